"""Averaging that a few broken or lying sites cannot carry off."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

import numpy as np

from fedprompt.common.files.storage import Array, Arrays
from fedprompt.common.settings.study import RobustSettings
from fedprompt.common.statistics.summands import Weighted
from fedprompt.strategies.aggregation.plain import Aggregator

# An `auto` bound, in medians of the round's norms.
_AUTO_BOUND = 1.5


@dataclass(frozen=True)
class RobustAggregator(Aggregator):
    """It must see each site's own share."""

    settings: RobustSettings

    def mean(self, shares: Sequence[Weighted]) -> Array:
        settings, (values, weights) = self.settings, zip(*shares, strict=True)
        if settings.average == "mean":
            return super().mean(list(map(Weighted, values, capped(weights, settings.max_weight))))
        # One site, one vote: a weight is only what a site claims.
        cut = (len(values) - 1) // 2  # All but the middle one or two: the median.
        if settings.average == "trimmed-mean":
            cut = min(cut, math.ceil(round(settings.trim * len(values), 9)))
        middle = np.sort(np.array(values, dtype=np.float64), axis=0)[cut : len(values) - cut]
        return np.asarray(middle.mean(axis=0), dtype=np.float32)


def aggregator_for(settings: RobustSettings) -> Aggregator:
    is_plain = settings.average == "mean" and settings.max_weight == 1
    return Aggregator() if is_plain else RobustAggregator(settings)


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
