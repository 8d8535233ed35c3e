"""What noise costs and how much a budget needs, by Opacus's Rényi accountant."""

import warnings
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ORDERS = (
    *(1.25, 1.5, 1.75, 2.0, 2.25, 2.5, 2.75, 3.0, 3.5, 4.0, 4.5),
    *range(5, 21),
    *(22, 24, 28, 32, 40, 48, 64, 96, 128, 256, 512),
)
# Noise multipliers 1% apart, from 0.2 to over 5,000. On a grid, each one's cost is computed once.
_NOISES = tuple(round(0.2 * 1.01**step, 4) for step in range(1024))


class Charge(NamedTuple):
    """Runs of the Gaussian mechanism on Poisson samples, as in an Opacus accountant's history."""

    noise_multiplier: float
    sample_rate: float
    steps: int


def epsilon(charges: Sequence[Charge], delta: float) -> float:
    """What the charges cost a patient who is in all of them."""
    return _to_epsilon(_compose(charges), delta)


def total_epsilon(studies: Sequence[Sequence[Sequence[Charge]]], delta: float) -> float:
    """What some studies cost together. Each is given as the charges of each of its parts.

    In one study a patient is in one part. That may be another one in the next study, so each study
    counts with its costliest part at each Rényi order.
    """
    if len(studies) == 1:
        return max(epsilon(part, delta) for part in studies[0])
    costliest = [np.max([_compose(part) for part in parts], axis=0) for parts in studies]
    return _to_epsilon(np.sum(costliest, axis=0), delta)


def least_noise(
    spent: Sequence[Charge], sample_rate: float, steps: int, budget: float, delta: float
) -> float | None:
    """The multiplier with which `steps` more stay within `budget`, if there is one."""
    return first_noise(
        lambda noise: epsilon([*spent, Charge(noise, sample_rate, steps)], delta) <= budget
    )


def first_noise(fits: Callable[[float], bool]) -> float | None:
    """The least multiplier that fits, where all larger ones fit too."""
    index = bisect_left(_NOISES, True, key=fits)
    return _NOISES[index] if index < len(_NOISES) else None


def _compose(charges: Sequence[Charge]) -> NDArray[np.float64]:
    """(orders,): the Rényi divergences of all of them together."""
    each = (steps * _divergences(noise, rate) for noise, rate, steps in charges)
    return sum(each, np.zeros(len(ORDERS)))


def _to_epsilon(divergences: NDArray[np.float64], delta: float) -> float:
    if not divergences.any():
        return 0.0
    from opacus.accountants.analysis.rdp import get_privacy_spent  # It takes seconds to import.

    with warnings.catch_warnings(action="ignore"):  # At the last order, the bound is only looser.
        spent, _ = get_privacy_spent(orders=ORDERS, rdp=divergences, delta=delta)
    return max(0.0, float(spent))


@lru_cache(maxsize=8192)
def _divergences(noise: float, rate: float) -> NDArray[np.float64]:
    from opacus.accountants.analysis.rdp import compute_rdp

    return np.asarray(compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=ORDERS))
