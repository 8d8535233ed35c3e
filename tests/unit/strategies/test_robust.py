import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedprompt.common.methods.fedmgp import draw
from fedprompt.common.queries.training import Bucket, Report, Weighted
from fedprompt.common.settings.training import RobustSettings
from fedprompt.common.wire.messages import digests
from fedprompt.strategies import aggregation
from fedprompt.strategies.aggregation import cap_weights, clip_updates
from rounds import floats, make_strategy, play
from studies import study

VALUES = st.floats(-(2.0**127), 2.0**127, width=32)
WEIGHTS = st.lists(st.integers(1, 10**9), min_size=1, max_size=12)
SITES = dict.fromkeys("abc", (1, 1, 0, 0))


def reduced(values, weights=None, **settings):
    pairs = zip(values, weights or [1] * len(values), strict=True)
    sent = [{Bucket("x"): Weighted(floats([value]), weight)} for value, weight in pairs]
    return aggregation.average(sent, {"x": floats([-7])}, RobustSettings(**settings))["x"][0]


def test_small_cases_by_hand():
    assert reduced([1, 2, 9, 100], average="median") == 5.5
    assert reduced([-50, 1, 2, 6, 100], average="trimmed-mean") == 3
    assert reduced([1, 2, 100], average="trimmed-mean", trim=0.1) == 2
    assert reduced([1, 3], average="trimmed-mean", trim=0.4) == 2
    assert reduced([0, 0, 8], [1, 1, 10**9], max_weight=0.5) == 4
    assert reduced([1, 100], [1, 0], average="median") == 1
    assert reduced([1], [0], average="median") == -7


@given(st.lists(VALUES, min_size=1, max_size=40))
def test_the_median_is_numpys(values):
    assert reduced(values, average="median") == np.float32(np.median(values))


@pytest.mark.parametrize("average", ["median", "trimmed-mean"])
@given(honest=st.lists(VALUES, min_size=8, max_size=8), hostile=st.tuples(VALUES, VALUES))
def test_two_of_ten_cannot_take_it_outside_the_others_values(average, honest, hostile):
    result = reduced([*hostile, *honest], [10**9] * 2 + [1] * 8, average=average)
    assert min(honest) <= result <= max(honest)


@given(st.lists(st.tuples(VALUES, st.integers(0, 10**9)), min_size=1, max_size=8))
def test_by_default_it_is_the_weighted_mean_bit_for_bit(pairs):
    values, weights = [value for value, _ in pairs], [weight for _, weight in pairs]
    total = sum(value * weight for value, weight in pairs)
    assert reduced(values, weights) == np.float32(total / sum(weights) if any(weights) else -7)


@given(WEIGHTS, st.floats(0.01, 1))
def test_capping_lowers_only_the_largest_weights_and_only_to_the_cap(weights, most):
    result = cap_weights(weights, most)
    share, least_possible = max(result) / sum(result), max(most, 1 / len(weights))
    assert result == [min(weight, max(result)) for weight in weights]
    assert share == pytest.approx(min(max(weights) / sum(weights), least_possible))


@given(st.lists(VALUES, min_size=3, max_size=3), st.floats(0.01, 100))
def test_clipping_bounds_the_step_and_keeps_its_direction(values, bound):
    start = {"x": floats([0, 0]), "y": floats([0])}
    sent = {"x": floats(values[:2]), "y": floats(values[2:])}
    result = clip_updates({"a": sent}, {"a": start}, bound)
    norm = np.linalg.norm(values)
    assert bool(result) == (norm > bound * (1 + 1e-12)) or norm == pytest.approx(bound)
    if result:
        after = np.concatenate(list(result["a"].values()))
        np.testing.assert_allclose(after, np.array(values) * bound / norm, rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize(("bound", "expected"), [(6, 12), ("auto", 11)])
def test_a_round_names_whom_it_clipped_and_records_what_arrived(bound, expected):
    strategy = make_strategy(study("promptfl", {"robust.max_norm": bound}), SITES, {"text": [10]})
    training = play(strategy, 1, {"a": {"text": [16]}, "b": {"text": [16]}, "c": {"text": [-3e38]}})
    assert strategy.model["text"].tolist() == [expected]
    assert training.clipped == ["c"]
    assert digests(training.updates[2].arrays) == digests({"text": floats([-3e38])})


def test_fedmgp_takes_the_median_slot_by_slot():
    settings = {"robust.average": "median", "fedmgp.visual_tokens": 0}
    strategy = make_strategy(study("fedmgp", settings), SITES, {"text": [[0], [0]]})
    answers, scores = {}, {"text": [0.0] * 5}
    for site, slots in zip(SITES, ([[1], [90]], [[2], [5]], [[-90], [4]]), strict=True):
        drawn = draw(strategy.study.fedmgp, scores, strategy.noise(1, site))["text"]
        report = Report(vectors={"text_scores": scores["text"], "text_drawn": drawn})
        answers[site] = ({"text": slots}, {"report": report})
    play(strategy, 1, answers)
    assert strategy.model["text"].tolist() == [[1], [5]]


def test_capt_takes_the_median_class_by_class_among_the_sites_that_have_it():
    sites = {"a": (5, 1, 0, 0), "b": (5, 0, 0, 0), "c": (10**6, 0, 0, 0)}
    model = {"general": [0], "class_tokens": [0, 0, 7, 7]}
    strategy = make_strategy(study("capt", {"robust.average": "median"}), sites, model)
    sent = {"a": 1, "b": 2, "c": -90}
    play(strategy, 1, {s: {"general": [v], "class_tokens": [v * 2] * 4} for s, v in sent.items()})
    assert strategy.model["general"].tolist() == [1]
    assert strategy.model["class_tokens"].tolist() == [2, 2, 7, 7]
