"""Values that a site computes alone, and whose sum is that of all sites' images together."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from fedprompt.common.files.storage import Array

# (true class, predicted class, count)
Cell = tuple[int, int, int]


class Summand(Protocol):
    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self: ...

    def disclosed(self) -> Iterable[int]:
        """The counts of images that it gives away, for a site's policy to judge."""


@dataclass(frozen=True)
class Confusion:
    # Those that are not zero.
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

    def disclosed(self) -> Iterable[int]:
        return (count for _, _, count in self.cells)


class Weighted(NamedTuple):
    """A site's share of a mean. It adds as (weight * value, weight)."""

    value: Array
    weight: float


class Bucket(NamedTuple):
    """A part of the model that is averaged with weights of its own: a tensor, or a row of one."""

    tensor: str
    row: int | None = None


Buckets = dict[Bucket, Weighted]
