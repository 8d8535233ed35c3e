import numpy as np
import pytest
from flwr.app import Array

from fedprompt.common.statistics import fixed_point, short_gram
from fedprompt.common.statistics.discriminant import triangle
from fedprompt.common.wire.tensors import from_array, to_array

WIDTH = 40


def images(count, seed=0):
    """Means far above the deviations, which span six orders. Some are constant, and two equal."""
    random = np.random.default_rng(seed)
    features = np.linspace(-0.1, 0.2, WIDTH) + np.logspace(-7, -1, WIDTH) * random.normal(
        size=(count, WIDTH)
    )
    features[:, :2], features[:, -2], features[:, -3] = (0, 0.4), features[:, -1], -features[:, -1]
    return features, random.uniform(0.05, 1, count)


def spread_of(sites):
    each = [
        {"weight": w.sum(keepdims=True), "weighted_sum": w @ x, "weighted_squares": w @ x**2}
        for x, w in sites
    ]
    return {k: fixed_point.decode(sum(fixed_point.encode(s[k]) for s in each)) for k in each[0]}


def gram_of(features, weights):
    return ((features.T * weights) @ features)[triangle(WIDTH)]


@pytest.mark.parametrize(("count", "sites"), [(0, 2), (1, 3), (2, 1), (500, 7), (200_000, 100)])
@pytest.mark.parametrize("lost", [0, 1])
def test_the_total_is_within_its_rounding_even_if_a_site_drops_out(count, sites, lost):
    features, weights = images(count)
    order = features[:, -1].argsort()  # Sites that are as unlike as can be.
    dealt = [(features[own], weights[own]) for own in np.array_split(order, sites + lost)]
    scales, dealt = short_gram.choose_scales(spread_of(dealt)), dealt[lost:]
    assert short_gram.LEAST_SCALE <= scales.min() <= scales.max() <= short_gram.MOST_SCALE
    total = sum(short_gram.encode(gram_of(*site), scales) for site in dealt)
    found = short_gram.decode(total, spread_of(dealt), scales)
    units = np.outer(scales, scales)[triangle(WIDTH)] / 2**29
    assert (abs(found - sum(gram_of(*site) for site in dealt)) <= units * (sites / 2 + 1)).all()


def test_scales_that_are_too_small_never_give_a_wrong_matrix():
    few, more = images(50), images(500)
    scales = short_gram.choose_scales(spread_of([few]))
    with pytest.raises(OverflowError):
        short_gram.decode(short_gram.encode(gram_of(*more), scales), spread_of([more]), scales)


@pytest.mark.parametrize(("edge", "bits"), [(2**30 - 1, 30), (0, 30), (2**30, 64), (-1, 64)])
def test_a_long_tensor_is_packed_only_where_nothing_is_lost(edge, bits):
    values = np.random.default_rng(0).integers(2**30, size=600_003)
    values[-1] = edge
    array = to_array(values)
    assert round(8 * len(array.data) / len(values)) == bits
    np.testing.assert_array_equal(from_array(array), values, strict=True)


@pytest.mark.parametrize("shape", [(600_001,), (10**12,), (2, 300_000), (), (-8,)])
def test_a_packed_tensor_of_another_shape_is_refused(shape):
    packed = to_array(np.zeros(600_000, np.int64))
    with pytest.raises(ValueError, match=r"length|unpack"):
        from_array(Array(packed.dtype, shape, packed.stype, packed.data))
