"""A wide Gram matrix in 30 bits an entry, which still add up over sites and under masks.

Most of an entry is the product of two features' means. The rest is at most the product of their
deviations. So the sites first send the `spread`: a weight, and each feature's weighted sum and sum
of squares. From its total the coordinator sets a scale for each feature. The sites then send each
entry in units that follow from two scales, modulo 2^30, and the means supply the bits above.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from fedprompt.common.statistics.fixed_point import Real, Whole

BITS = 30
MODULUS = 2**BITS
# Up to so many features, the 64-bit matrix takes 4 MB and is not worth a second exchange.
MOST_EXACT_WIDTH = 1024
# Of a scale. The least is far above the rounding of the spread, which travels in fixed point.
LEAST_SCALE, MOST_SCALE = 1e-4, 1e4

Scales = NDArray[np.float32]


def spread_shapes(width: int) -> dict[str, tuple[int, ...]]:
    return {"weight": (1,), "weighted_sum": (width,), "weighted_squares": (width,)}


def choose_scales(spread: Mapping[str, Real]) -> Scales:
    """Sites are told them, so their squares are rounded up to a power of two.

    They also hold for any part of the images that `spread` is of.
    """
    needed = 1.1 * _scatter(spread) + 1e-6 * np.abs(spread["weighted_squares"]) + LEAST_SCALE**2
    return np.asarray(np.sqrt(2 ** np.ceil(np.log2(needed))), np.float32)


def encode(gram: Real, scales: Scales) -> Whole:
    """Of a lower triangle, row by row."""
    found = np.empty(len(gram), np.int64)
    for _, entries, units in _rows(scales):
        found[entries] = np.rint(gram[entries] / units) % MODULUS
    return found


def decode(total: Whole, spread: Mapping[str, Real], scales: Scales) -> Real:
    """From the sum of any sites' `encode`. Raises `OverflowError` if the scales were too small."""
    if not (1.05 * _scatter(spread) <= scales.astype(float) ** 2).all():
        raise OverflowError("the features vary more than the scales allow")
    found, sums, means = np.empty(len(total)), spread["weighted_sum"], _means(spread)
    for row, entries, units in _rows(scales):
        lowest = np.rint(sums[row] * means[: row + 1] / units) - MODULUS // 2
        found[entries] = units * (lowest + (total[entries] % MODULUS - lowest) % MODULUS)
    return found


def _means(spread: Mapping[str, Real]) -> Real:
    weight = spread["weight"].item()
    return spread["weighted_sum"] * (1 / weight if weight > 0 else 0)


def _scatter(spread: Mapping[str, Real]) -> Real:
    return np.maximum(spread["weighted_squares"] - spread["weighted_sum"] * _means(spread), 0)


def _rows(scales: Scales) -> Iterator[tuple[int, slice, Real]]:
    """Each row of the triangle, where its entries lie, and their units."""
    wide = scales.astype(float)
    for row, scale in enumerate(wide):
        start = row * (row + 1) // 2
        yield row, slice(start, start + row + 1), wide[: row + 1] * (2 * scale / MODULUS)
