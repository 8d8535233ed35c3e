"""Confusion counts, the names of the scores, and which classes count as a long tail's."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

HEADLINE = ("accuracy", "balanced_accuracy", "macro_f1")
CLINICAL = ("auroc", "average_precision", "brier", "ece", "intervals")
TIERS = ("head", "mid", "tail")
# HM is the harmonic mean of base and novel, and CM the mean of local and HM.
BASE_TO_NOVEL = ("local", "base", "novel", "hm", "cm")
_HEAD_SHARE, _MID_SHARE = 0.75, 0.95

# (true class, predicted class, count)
Cell = tuple[int, int, int]


@dataclass(frozen=True)
class Confusion:
    """A sparse confusion matrix: only the cells that are not zero."""

    cells: list[Cell]

    @classmethod
    def of(cls, targets: Iterable[int], decisions: Iterable[int]) -> Self:
        return cls.total([cls([(*pair, 1) for pair in zip(targets, decisions, strict=True)])])

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        counts: Counter[tuple[int, int]] = Counter()
        for part in parts:
            for true, guess, count in part.cells:
                counts[true, guess] += count
        return cls([(*pair, count) for pair, count in sorted(counts.items())])

    def margins(self, groups: int) -> list[NDArray[Any]]:
        """Three arrays of (groups,): the true, the predicted and the correct count of each."""
        true, guess, count = np.array(self.cells, dtype=np.int64).reshape(-1, 3).T
        pairs = ((true, count), (guess, count), (true, count * (true == guess)))
        return [np.bincount(index, weight, groups) for index, weight in pairs]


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
