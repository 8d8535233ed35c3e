"""Values that a site computes alone, and whose sum is that of all sites' images together."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol, Self

from fedprompt.common.files.storage import Array


class Summand(Protocol):
    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self: ...

    def disclosed(self) -> Iterable[int]:
        """The counts of images that it gives away, for a site's policy to judge."""


class Weighted(NamedTuple):
    """A site's share of a mean. It adds as (weight * value, weight)."""

    value: Array
    weight: float


class Bucket(NamedTuple):
    """A part of the model that is averaged with weights of its own: a tensor, or a row of one."""

    tensor: str
    row: int | None = None


Buckets = dict[Bucket, Weighted]
