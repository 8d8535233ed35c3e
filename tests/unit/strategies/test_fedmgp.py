from collections import Counter
from itertools import permutations

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from fedprompt.common.methods.fedmgp import draw
from fedprompt.common.queries.training import Report
from rounds import make_strategy, play
from studies import study

SCORES = {"text": [0.9, 0.1, 0.5, -0.3, 0.6], "visual": [0.0, 0.8, 0.1, 0.2, 0.7]}
SITES = {"a": [1, 0, 0, 0], "b": [3, 0, 0, 0]}


def strategy_with(**settings):
    chosen = study("fedmgp", {f"fedmgp.{key}": value for key, value in settings.items()})
    return make_strategy(chosen, SITES, {"text": [[0], [0]], "visual": [[0], [0]]})


def draws(count, **settings):
    strategy = strategy_with(**settings)
    return [draw(strategy.study.fedmgp, SCORES, strategy.noise(n, "a")) for n in range(count)]


def honest(strategy, site, prompts, **changes):
    drawn = draw(strategy.study.fedmgp, SCORES, strategy.noise(1, site))
    vectors = {f"{name}_scores": values for name, values in SCORES.items()}
    vectors |= {f"{name}_drawn": values for name, values in drawn.items()}
    return {"text": prompts, "visual": prompts}, {"report": Report(vectors=vectors | changes)}


@pytest.mark.parametrize(("selection", "scale"), [("similarity", 2), ("random", 0)])
def test_draws_follow_the_softmax_without_replacement(selection, scale):
    results = draws(6000, temperature=0.5, selection=selection)
    for name, scores in SCORES.items():
        p, seen = softmax(np.array(scores) * scale), Counter(tuple(r[name]) for r in results)
        pairs = list(permutations(range(5), 2))
        expected = [len(results) * p[i] * p[j] / (1 - p[i]) for i, j in pairs]
        assert chisquare([seen[pair] for pair in pairs], expected).pvalue > 0.001


def test_the_other_selections():
    assert draws(1, selection="top") == [{"text": [0, 4], "visual": [1, 4]}]
    assert draws(1, selection="all")[0]["text"] == [0, 1, 2, 3, 4]
    assert draws(1, selection="top", paired=True) == [{"text": [4, 0], "visual": [4, 0]}]
    assert all(result["text"] == result["visual"] for result in draws(20, paired=True))
    assert any(result["text"] != result["visual"] for result in draws(20, selection="random"))


def test_slots_are_averaged_apart_by_sample_count():
    strategy = strategy_with()
    answers = {"a": honest(strategy, "a", [[4], [0]]), "b": honest(strategy, "b", [[0], [8]])}
    training = play(strategy, 1, answers)
    received = training.received
    assert strategy.model["text"].tolist() == [[1], [6]]
    assert received["a"][0].site_vectors["a"] != received["b"][0].site_vectors["b"]
    details = training.details["text"]
    assert sum(details["draws"]) == 4
    assert 1.4 < details["entropy"] < np.log(5)


@pytest.mark.parametrize(
    "changes",
    [
        {"text_drawn": [3, 3]},
        {"visual_scores": [0.1]},
        {"text_scores": []},
        {"text_scores": [9] * 5},
    ],
)
def test_a_draw_that_the_noise_does_not_give_is_refused(changes):
    strategy = strategy_with()
    training = play(strategy, 1, {"a": honest(strategy, "a", [[1], [1]], **changes)})
    assert training.refused == {"a": "wrong-draw"}
