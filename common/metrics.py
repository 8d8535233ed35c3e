"""Scores, all derived from confusion counts so that sites' results pool exactly."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

# Rows of (true class, predicted class, count), for the cells that are not zero.
Confusion = list[tuple[int, int, int]]

HEADLINE = ("accuracy", "balanced_accuracy", "macro_f1")
TIERS = ("head", "mid", "tail")
# HM is the harmonic mean of base and novel, and CM the mean of local and HM.
BASE_TO_NOVEL = ("local", "base", "novel", "hm", "cm")
_HEAD_SHARE, _MID_SHARE = 0.75, 0.95


def confusion(truth: Iterable[int], predicted: Iterable[int]) -> Confusion:
    return pool([[(true, guess, 1) for true, guess in zip(truth, predicted, strict=True)]])


def pool(confusions: Iterable[Confusion]) -> Confusion:
    cells: Counter[tuple[int, int]] = Counter()
    for part in confusions:
        for true, guess, count in part:
            cells[true, guess] += count
    return [(true, guess, count) for (true, guess), count in sorted(cells.items())]


def tiers(train_counts: Sequence[int]) -> list[str]:
    """By falling size, classes are head while they hold at most 75% of the images, mid to 95%.

    The largest is head whatever it holds.
    """
    result, covered, total = [""] * len(train_counts), 0, sum(train_counts)
    for index in sorted(range(len(train_counts)), key=lambda index: -train_counts[index]):
        share = (covered + train_counts[index]) / total if covered else 0
        result[index] = TIERS[(share > _HEAD_SHARE) + (share > _MID_SHARE)]
        covered += train_counts[index]
    return result


def scores(counts: Confusion, classes: Sequence[str], class_tiers: Sequence[str]) -> dict[str, Any]:
    """Means run over the classes that have images. A score without images is `None`."""
    true, guess, count = np.array(counts, dtype=np.int64).reshape(-1, 3).T
    support = np.bincount(true, count, len(classes))
    predicted = np.bincount(guess, count, len(classes))
    correct = np.bincount(true, count * (true == guess), len(classes))
    present = np.flatnonzero(support).tolist()
    recall = {index: float(correct[index] / support[index]) for index in present}
    f1 = {i: float(2 * correct[i] / (support[i] + predicted[i])) for i in present}
    return {
        "images": int(support.sum()),
        "accuracy": float(correct.sum() / support.sum()) if present else None,
        "balanced_accuracy": _mean(list(recall.values())),
        "macro_f1": _mean(list(f1.values())),
        **{tier: _mean([recall[i] for i in present if class_tiers[i] == tier]) for tier in TIERS},
        "per_class": {
            classes[i]: {"images": int(support[i]), "recall": recall[i], "f1": f1[i]}
            for i in present
        },
    }


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
