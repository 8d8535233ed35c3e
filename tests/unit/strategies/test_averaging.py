from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Message
from hypothesis import given
from hypothesis import strategies as st

from fedprompt.common.language.codebook import Codebook
from fedprompt.common.queries.evaluation import EvaluateQuery, EvaluateReply
from fedprompt.common.queries.training import Bucket, Report, TrainQuery, TrainReply, Weighted
from fedprompt.common.settings.training import RobustSettings
from fedprompt.common.wire.messages import holds, pack, to_record, unpack
from fedprompt.strategies import aggregation
from pictures import CLASSES
from rounds import FINGERPRINT, floats, make_strategy, play
from studies import study

SITES = {"a": [1, 0, 0, 0], "b": [1, 1, 1, 0]}
PLAIN = RobustSettings()
VALUES = st.floats(-(2.0**127), 2.0**127, width=32)


@given(st.lists(st.tuples(VALUES, st.integers(1, 10**9)), min_size=1, max_size=8))
def test_a_mean_lies_among_its_values_whatever_the_scale_of_the_weights(pairs):
    values, weights = [floats([value]) for value, _ in pairs], [weight for _, weight in pairs]
    mean = aggregation.mean(list(map(Weighted, values, weights)), PLAIN)
    assert min(values) <= mean <= max(values)
    assert mean == aggregation.mean(list(map(Weighted, values, [4 * w for w in weights])), PLAIN)


def test_promptfl_averages_by_sample_count():
    strategy = make_strategy(study("promptfl"), SITES, {"text": [0, 0]})
    play(strategy, 1, {"a": {"text": [4, 0]}, "b": {"text": [0, 8]}})
    assert strategy.model["text"].tolist() == [1, 6]


@given(st.lists(st.dictionaries(st.integers(0, 3), st.integers(0, 9)), max_size=5))
def test_each_bucket_has_its_own_weights_and_one_without_any_stays(weights):
    sent = [
        {Bucket("x", row): Weighted(floats(site), weight) for row, weight in own.items()}
        for site, own in enumerate(weights)
    ]
    held = {"x": floats([-1] * 4)}
    for row, mean in enumerate(aggregation.average(sent, held, PLAIN)["x"]):
        own = [each.get(row, 0) for each in weights]
        assert mean == pytest.approx(np.average(range(len(own)), weights=own) if any(own) else -1)
    assert held["x"].tolist() == [-1] * 4


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ({"text": [np.nan, 0]}, "not-finite"),
        ({"text": [np.inf, 0]}, "not-finite"),
        (({"text": [1, 1]}, {"loss": np.nan}), "not-finite"),
        (({"text": [1, 1]}, {"report": Report(scores={"x": np.inf})}), "not-finite"),
        ({"text": [1]}, "wrong-shape"),
        ({"text": [1, 1], "extra": [1]}, "wrong-shape"),
        ({}, "wrong-shape"),
        (({"text": [1, 1]}, {"examples": 0}), "no-samples"),
        (({"text": [1, 1]}, {"round": 7}), "stale"),
        (({"text": [1, 1]}, {"fingerprint": "e" * 64}), "wrong-backbone"),
    ],
)
def test_a_bad_update_is_left_out(answer, reason):
    strategy = make_strategy(study("promptfl"), SITES, {"text": [0, 0]})
    training = play(strategy, 1, {"a": {"text": [2, 3]}, "b": answer})
    assert training.refused == {"b": reason}
    assert strategy.model["text"].tolist() == [2, 3]
    assert [member.accepted_round for member in strategy.roster.members.values()] == [1, 0]


def test_too_few_updates_change_nothing():
    strategy = make_strategy(study("promptfl", {"min_sites": 2}), SITES, {"text": [5]})
    play(strategy, 1, {"a": {"text": [2]}, "b": {"text": [np.nan]}})
    assert strategy.model["text"].tolist() == [5]
    assert strategy.roster.members["a"].accepted_round == 0


def test_fedmap_refuses_an_update_from_another_codebook():
    ours = Codebook.from_templates(CLASSES)
    other = Codebook(descriptions=ours.descriptions | {"blue": ("like the sea",)})
    strategy = make_strategy(study("fedmap"), SITES, {"visual": [0]}, codebook=ours)
    answers = {
        site: ({"visual": [value]}, {"report": Report(codebook_digest=codebook.digest)})
        for site, value, codebook in (("a", 2, ours), ("b", 50, other))
    }
    training = play(strategy, 1, answers)
    received = training.received
    assert received["b"][0].codebook == ours
    assert training.refused == {"b": "wrong-codebook"}
    assert strategy.model["visual"].tolist() == [2]


def test_server_momentum_carries_on_what_the_sites_moved():
    chosen = study("promptfl", {"training.server_momentum": 0.5})
    strategy = make_strategy(chosen, SITES, {"text": [0, 0]})
    play(strategy, 1, {"a": {"text": [4, 4]}})
    play(strategy, 2, {"a": {"text": [5, 4]}})
    assert strategy.model["text"].tolist() == [7, 4]


@pytest.mark.parametrize(("epochs", "expected"), [(1, 7), (2, 7), (4, 6)])
def test_server_momentum_fades_where_sites_take_more_steps(epochs, expected):
    training = {"server_momentum": 0.5, "server_momentum_steps": 2, "epochs": epochs}
    strategy = make_strategy(study("promptfl", {"training": training}), SITES, {"text": [0]})
    play(strategy, 1, {"a": {"text": [4]}})
    play(strategy, 2, {"a": {"text": [5]}})
    assert strategy.model["text"].tolist() == [expected]


def test_flowers_own_loop_can_drive_a_strategy():
    def send_and_receive(messages, timeout):
        for request in messages:
            if holds(request.content, TrainQuery):
                asked, arrays = unpack(request.content, TrainQuery)
                reply = TrainReply(round=asked.round, fingerprint=FINGERPRINT, examples=1, loss=1)
                yield Message(pack(reply, {"text": arrays["text"] + 1}), reply_to=request)
            else:
                number = unpack(request.content, EvaluateQuery)[0].round
                reply = EvaluateReply(round=number, confusions={"global": [(0, 0, 1), (1, 0, 1)]})
                yield Message(pack(reply), reply_to=request)

    strategy = make_strategy(study("promptfl"), SITES, {"text": [0]})
    grid = SimpleNamespace(send_and_receive=send_and_receive)
    result = strategy.start(grid, to_record(strategy.model), num_rounds=2)
    assert result.arrays["text"].numpy().tolist() == [2]
    assert result.evaluate_metrics_clientapp[2]["accuracy"] == 0.5
