"""Means of the sites' updates, and ways to keep a few broken or lying sites from steering them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import median
from typing import Literal

import numpy as np

from fedprompt.common.files.storage import Array, Arrays
from fedprompt.common.queries.training import Bucket, Buckets, Weighted
from fedprompt.common.settings.training import RobustSettings

# An `auto` bound, in medians of the round's norms.
_AUTO_BOUND = 1.5


def average(sent: Iterable[Buckets], held: Arrays, settings: RobustSettings) -> Arrays:
    """`held`, with the mean in each bucket that some site has given a weight."""
    shares: dict[Bucket, list[Weighted]] = defaultdict(list)
    for buckets in sent:
        for bucket, share in buckets.items():
            if share.weight:
                shares[bucket].append(share)
    result = {name: array.copy() for name, array in held.items()}
    for (name, row), own in shares.items():
        result[name][... if row is None else row] = mean(own, settings)
    return result


def mean(shares: Sequence[Weighted], settings: RobustSettings) -> Array:
    """The weighted mean, the median or the trimmed mean of one bucket, in float32."""
    values, weights = zip(*shares, strict=True)
    if settings.average == "mean":
        capped, total = cap_weights(weights, settings.max_weight), np.zeros(np.shape(values[0]))
        for value, weight in zip(values, capped, strict=True):
            total += value.astype(np.float64) * weight
        # Divided last, as a masked sum is, so that the two round alike.
        return (total / sum(capped)).astype(np.float32)
    # One site, one vote: a weight is only what a site claims.
    cut = (len(values) - 1) // 2  # All but the middle one or two: the median.
    if settings.average == "trimmed-mean":
        cut = min(cut, math.ceil(round(settings.trim * len(values), 9)))
    middle = np.sort(np.array(values, dtype=np.float64), axis=0)[cut : len(values) - cut]
    return np.asarray(middle.mean(axis=0), dtype=np.float32)


def cap_weights(weights: Sequence[float], most: float) -> Sequence[float]:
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


def clip_updates(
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
