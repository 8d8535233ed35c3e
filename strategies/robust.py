"""Averaging that a few broken or lying sites cannot carry off."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Literal

import numpy as np
from flwr.serverapp.strategy.fedtrimmedavg import trim_mean

from fedprompt.common.files.storage import Array, Arrays
from fedprompt.common.settings.protection import RobustSettings
from fedprompt.strategies.reduction import Reduce, weighted_mean

# An `auto` bound, in medians of the round's norms.
_AUTO_BOUND = 1.5


def reducer(settings: RobustSettings) -> Reduce:
    def reduce(values: Sequence[Array], weights: Sequence[float], reference: Array) -> Array:
        if settings.average == "mean":
            return weighted_mean(values, capped(weights, settings.max_weight), reference)
        # One site, one vote: a weight is only what a site claims.
        votes = [value for value, weight in zip(values, weights, strict=True) if weight]
        if not votes:
            return reference
        cut = (len(votes) - 1) // 2  # All but the middle one or two: the median.
        if settings.average == "trimmed-mean":
            cut = min(cut, math.ceil(round(settings.trim * len(votes), 9)))
        # Flower takes a share, and rounds it down to a number of values.
        middle = trim_mean(np.array(votes, dtype=np.float64), (cut + 0.25) / len(votes))
        return np.asarray(middle, dtype=np.float32)

    return reduce


def capped(weights: Sequence[float], most: float) -> Sequence[float]:
    """Lowers the largest weights until none has more than the share `most`, or all are equal."""
    falling = sorted(filter(None, weights), reverse=True)
    if not falling or falling[0] <= most * sum(falling):
        return weights
    ceiling = falling[-1]
    for lowered in range(1, min(len(falling), math.ceil(1 / most - 1e-9))):
        level = most * sum(falling[lowered:]) / (1 - most * lowered)
        if level >= falling[lowered]:
            ceiling = level
            break
    return [min(weight, ceiling) for weight in weights]


def clipped(
    sent: Mapping[str, Arrays], starts: Mapping[str, Arrays], max_norm: float | Literal["auto"]
) -> dict[str, Arrays]:
    """The sites that moved too far from where they started, each pulled back to the bound."""
    # Not Flower's clipping, which works in float32: a hostile update overflows that.
    steps = {
        site: {name: arrays[name].astype(np.float64) - starts[site][name] for name in arrays}
        for site, arrays in sent.items()
    }
    norms = {site: math.hypot(*map(np.linalg.norm, step.values())) for site, step in steps.items()}
    bound = _AUTO_BOUND * median(norms.values()) if max_norm == "auto" else max_norm
    return {
        site: {
            name: (starts[site][name] + step * (bound / norm)).astype(np.float32)
            for name, step in steps[site].items()
        }
        for site, norm in norms.items()
        if norm > bound
    }
