"""Confusion counts, the names of the scores, and which classes count as a long tail's."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

HEADLINE = ("accuracy", "balanced_accuracy", "macro_f1")
CLINICAL = (
    "auroc",
    "average_precision",
    "brier",
    "ece",
    "worst_class_ece",
    "patients",
    "intervals",
)
TIERS = ("head", "mid", "tail")
# HM is the harmonic mean of base and novel, and CM the mean of local and HM.
BASE_TO_NOVEL = ("local", "base", "novel", "hm", "cm")
_HEAD_SHARE, _MID_SHARE = 0.75, 0.95
# Classes are about equally common if they differ by at most this factor.
_ALIKE = 1.5
# A class that is smaller than the one before it by over this factor begins another cluster.
_GAP = 1.2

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

    A class with half the images of the largest is head whatever it holds. A cluster of about
    equally common classes is not divided: it goes to the head if one of them has that half, and
    else to the tier of its smallest.
    """
    sizes, covered, total = sorted(train_counts, reverse=True), 0, sum(train_counts) or 1
    tier_of: dict[int, str] = {}
    for cluster in _clusters(sizes):
        covered += sum(cluster)
        tier = (covered / total > _HEAD_SHARE) + (covered / total > _MID_SHARE)
        tier_of |= dict.fromkeys(cluster, TIERS[0 if 2 * cluster[0] >= sizes[0] else tier])
    return [tier_of[count] for count in train_counts]


def _clusters(sizes: list[int]) -> Iterator[list[int]]:
    """Divides falling sizes at their gaps. A long, smooth slope keeps only equal ones together."""
    gaps = [at for at in range(1, len(sizes)) if sizes[at - 1] > _GAP * sizes[at]]
    for start, end in pairwise([0, *gaps, len(sizes)]):
        run = sizes[start:end]
        yield from [run] if run[0] <= _ALIKE * run[-1] else ([*same] for _, same in groupby(run))
