import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedprompt.common.statistics import fixed_point
from fedprompt.common.statistics.discriminant import NEVER, ClassMeans, fit_lda, triangle


@given(st.integers(0, 1000), st.floats(0.01, 30))
def test_the_classifier_from_sums_is_that_of_the_pooled_images(seed, shrinkage):
    random = np.random.default_rng(seed)
    labels = np.repeat([0, 1, 3], [30, 9, 2])  # Nobody has class 2.
    features = random.normal(size=(41, 6)) + random.normal(size=(4, 6))[labels]
    weights, members = random.uniform(0.1, 1, 4), np.eye(4)[labels].T
    gram = ((features.T * weights[labels]) @ features)[triangle(6)]
    classes = ClassMeans.of(members.sum(1), members @ features)
    (found,), (bias,) = fit_lda(classes, gram, weights, [shrinkage], [2, 4])

    means = {c: features[labels == c].mean(0) for c in (0, 1, 3)}
    within = features - [means[c] for c in labels]
    covariance = np.cov(within.T, aweights=weights[labels], ddof=0)
    spreads = np.repeat([np.trace(covariance[:2, :2]), np.trace(covariance[2:, 2:])], [2, 4])
    inverse = np.linalg.inv(covariance + shrinkage * np.diag(spreads) * 2 / 6)
    allowances = 1.5 * np.trace(covariance @ inverse) / (np.array([30, 9, 2]) + 4)
    squares = [
        np.sum((features - mean) @ inverse * (features - mean), 1) - allowance
        for mean, allowance in zip(means.values(), allowances, strict=True)
    ]
    logits = features @ found.T + bias
    assert np.ptp(logits[:, [0, 1, 3]] + np.transpose(squares) / 2, axis=1).max() < 1e-8
    assert (logits[:, 2] == NEVER).all()


def test_anchors_point_from_the_mean_of_the_classes_to_each_and_ignore_their_sizes():
    means = np.array([[1.0, 0], [0, 1], [-1, -1]]) / 10 + 5
    counts = np.array([1000.0, 10, 1])
    classes = ClassMeans.of(counts, counts[:, None] * means)
    np.testing.assert_allclose(classes.centre, [5, 5])
    anchors = classes.anchors()
    expected = [[1, 0], [0, 1], [-(0.5**0.5)] * 2]
    np.testing.assert_allclose(anchors / np.linalg.norm(anchors[0]), expected, atol=1e-9)


@given(st.lists(st.floats(-1, 1), min_size=1, max_size=30))
def test_values_within_the_range_add_up_without_wrapping(shares):
    values = np.array(shares) * np.nextafter(fixed_point.LARGEST / len(shares), 0)
    total = fixed_point.decode(fixed_point.encode(values, len(shares)).sum())
    assert total == pytest.approx(values.sum(), abs=1e-8)


@given(st.integers(1, 1000), st.floats(min_value=1) | st.floats(max_value=-1) | st.just(np.nan))
def test_a_value_that_could_overflow_is_refused(summands, factor):
    with pytest.raises(OverflowError):
        fixed_point.encode(np.array([0, factor * (fixed_point.LARGEST / summands)]), summands)
