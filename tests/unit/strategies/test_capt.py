import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedprompt.common.tasks.scores import Confusion
from fedprompt.strategies.capt.bandit import PERIODS, Bandit, periods_for
from fedprompt.strategies.capt.clustering import heterogeneity_clusters, similarity_clusters
from rounds import make_strategy, play
from studies import study

# Alike: a with b, and c with d. Filling each other's gaps: a with c, and b with d.
SITES = {"a": [9, 0, 0, 0], "b": [3, 1, 0, 0], "c": [0, 0, 2, 0], "d": [0, 0, 6, 0]}
MODEL = {"general": [0], "class_tokens": [[-1], [-2], [-3], [-4]]}


def sent(value):
    return {"general": [value], "class_tokens": [[value]] * 4}


def capt(period, rounds=20, sites=SITES):
    return make_strategy(study("capt", {"capt.period": period, "rounds": rounds}), sites, MODEL)


def groups(labels):
    return sorted([i for i, other in enumerate(labels) if other == label] for label in set(labels))


def test_planted_similarity_clusters_are_recovered():
    random = np.random.default_rng(0)
    centres, planted = random.dirichlet([0.3] * 10, 4), random.permutation(20) % 4
    histograms = [random.multinomial(random.integers(50, 5000), centres[c]) for c in planted]
    assert groups(similarity_clusters(histograms, 4)) == groups(planted.tolist())


def test_sites_that_fill_each_others_gaps_come_together():
    histograms = [[5, 5, 0, 0], [5, 0, 5, 0], [0, 0, 9, 9], [0, 1, 0, 1]]
    assert groups(heterogeneity_clusters(histograms, 4)) == [[0, 2], [1, 3]]


@pytest.mark.parametrize("cluster", [similarity_clusters, heterogeneity_clusters])
@given(st.lists(st.lists(st.integers(0, 9), min_size=3, max_size=3), min_size=1, max_size=12))
def test_any_histograms_give_the_right_number_of_clusters(cluster, histograms):
    labels = cluster(histograms, 4)
    assert len(labels) == len(histograms)
    assert len(set(labels)) == min(4, max(1, len(histograms) // 2))


@pytest.mark.parametrize("best", [1, 3, 10])
def test_the_bandit_finds_the_better_arm(best):
    random, bandit = np.random.default_rng(best), Bandit()
    for _ in range(60):
        arm = bandit.choose(PERIODS)
        bandit.reward(arm, random.normal(0.02 if arm == best else 0.005, 0.003))
    assert [arm for arm, _ in bandit.history[30:]].count(best) > 20


def test_long_periods_are_left_out_of_short_studies():
    assert [periods_for(rounds, 10) for rounds in (2, 12, 40)] == [[1], [1, 2, 3], list(PERIODS)]
    assert periods_for(40, 2) == [1, 2]


def test_class_tokens_are_weighted_by_class_counts_and_kept_where_nobody_has_the_class():
    strategy = capt(1)
    received = play(strategy, 1, {"a": sent(4), "b": sent(8), "c": sent(0), "d": sent(12)}).received
    assert strategy.model["class_tokens"][:, 0].tolist() == [5, 8, 9, -4]
    assert strategy.model["general"][0] == pytest.approx((36 + 32 + 72) / 21)
    assert received["a"][0].vectors["prior"] == pytest.approx(np.array([13, 2, 9, 1]) / 25)


def test_between_global_rounds_a_site_gets_its_own_clusters_values():
    strategy = capt(3)
    training = play(strategy, 1, {"a": sent(4), "c": sent(15)})
    assert strategy.model["general"].tolist() == [0]
    clusters = training.details["clusters"]
    assert groups(list(clusters["similarity"].values())) == [[0, 1], [2, 3]]
    assert groups(list(clusters["heterogeneity"].values())) == [[0, 2], [1, 3]]

    training = play(strategy, 2, {"a": sent(4), "b": sent(4)})
    received = training.received
    assert received["a"][1]["general"].tolist() == [6]
    assert received["b"][1]["general"].tolist() == [0]
    assert received["b"][1]["class_tokens"][:, 0].tolist() == [4, -2, -3, -4]

    training = play(strategy, 3, {"d": sent(7)})
    assert strategy.model["class_tokens"][:, 0].tolist() == [4, 4, 9, -4]
    assert (
        play(strategy, 4, {"a": sent(0)}).received["a"][1]["general"] == strategy.model["general"]
    )


def test_the_last_round_is_global():
    strategy = capt(10, rounds=2)
    for number in (1, 2):
        play(strategy, number, dict.fromkeys(SITES, sent(number)))
    assert strategy.model["general"].tolist() == [2]


def test_a_newcomer_redraws_the_clusters_and_starts_from_the_global_values():
    strategy = capt(5, sites={site: SITES[site] for site in "acd"})
    training = play(strategy, 1, dict.fromkeys("acd", sent(7)))
    strategy.roster.admit("b", 99, tuple(SITES["b"]))
    training = play(strategy, 2, {"a": sent(1), "b": sent(1)})
    received = training.received
    assert [received[site][1]["class_tokens"][0, 0] for site in "ab"] == [7, -1]
    assert len(set(training.details["clusters"]["similarity"].values())) == 2


def test_the_bandit_sets_the_period_from_the_validation_gain_per_round():
    strategy, periods, right = capt("bandit", rounds=12), [], 10

    def validation(training=None):
        """Of two classes with 100 images each, so the macro-F1 is `right` in percent."""
        nonlocal right
        if training:
            periods.append(training.details["period"])
            right += {1: 1, 2: 5, 3: 2}[periods[-1]]
        cells = [(a, b, right if a == b else 100 - right) for a in (0, 1) for b in (0, 1)]
        return strategy.study.prediction_task.scores(Confusion(cells))

    strategy.end_round(0, validation())
    for number in range(1, 9):
        play(strategy, number, {"a": sent(1)}, validation)
    assert periods == [1, 2, 2, 3, 3, 3, 2, 2]
    assert [gain for _, gain in strategy.bandit.history] == pytest.approx([0.01, 0.05, 0.02, 0.05])
