"""How several sites' values become one. Strategies never average by themselves."""

from collections.abc import Callable, Sequence

import numpy as np

from fedprompt.common.files.storage import Array

# (values, weights, reference), where the reference is what the server last held in their place.
Reduce = Callable[[Sequence[Array], Sequence[float], Array], Array]


def weighted_mean(values: Sequence[Array], weights: Sequence[float], reference: Array) -> Array:
    total = sum(weights)
    if total == 0:
        return reference
    mean = np.zeros(reference.shape, dtype=np.float64)
    for value, weight in zip(values, weights, strict=True):
        mean += value.astype(np.float64) * (weight / total)
    return mean.astype(np.float32)
