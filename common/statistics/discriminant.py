"""Classifiers that follow from summed features: class anchors, and linear discriminant analysis."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedprompt.common.statistics.fixed_point import Real

# The bias of a class of which nothing was summed.
NEVER = -1e4
# The logit of a class's mean along its own anchor, as a root mean square over the classes.
_ANCHOR_LOGIT = 4.0
# A noised count below this is taken for an absent class.
_FEWEST = 0.5
_LEAST_VARIANCE = 1e-6
# For independent images it would be 1, and a patient's are alike. With only a few, the allowance
# is as uncertain as it is large, and in full would let the class take every image.
_ALLOWANCE, _DAMPING_IMAGES = 1.5, 4


@dataclass(frozen=True)
class ClassMeans:
    counts: Real
    means: Real  # (classes, width), and zero for a class without images
    # The deviation of the noise on each of a class's means.
    noise: Real

    @classmethod
    def of(cls, counts: Real, sums: Real, noise: Real | float = 0) -> "ClassMeans":
        """`noise` is that on the sums."""
        counts = np.where(counts > _FEWEST, counts, 0)
        shares = np.divide(1, counts, np.zeros_like(counts), where=counts > 0)
        return cls(counts, sums * shares[:, None], noise * shares)

    @property
    def present(self) -> np.ndarray:
        return self.counts > 0

    @property
    def centre(self) -> Real:
        """Every class weighs the same, but for those whose mean is mostly noise."""
        weights = self.present / (1 + self.means.shape[1] * self.noise**2)
        return np.asarray(np.average(self.means, axis=0, weights=weights))

    def anchors(self) -> Real:
        """(classes, width), all of one length: a logit is an anchor times (features - centre)."""
        away = (self.means - self.centre) * self.present[:, None]
        lengths = np.linalg.norm(away, axis=1, keepdims=True)
        # Noise lengthens a mean, so under privacy the least noisy half sets the scale.
        sure = self.present & (self.noise <= np.median(self.noise[self.present]))
        scale = _ANCHOR_LOGIT / max(1e-6, float(np.sqrt(np.mean(lengths[sure] ** 2))))
        return np.asarray(scale * away / np.maximum(lengths, 1e-12))

    def findings_anchors(self) -> tuple[Real, Real]:
        """Each points from the images without a finding to those with it.

        The centre is the point nearest the images' mean that lies halfway along every one.
        """
        having, lacking = self.means[:-1].reshape(2, -1, self.means.shape[1])
        away = (having - lacking) * self.present[:-1].reshape(2, -1, 1).all(0)
        anchors = _ANCHOR_LOGIT * away / np.maximum((away**2).sum(1, keepdims=True), 1e-12)
        offsets = (anchors * ((having + lacking) / 2 - self.means[-1])).sum(1)
        return anchors, self.means[-1] + np.linalg.lstsq(anchors, offsets)[0]


def triangle(width: int) -> NDArray[np.bool_]:
    """The entries of a Gram matrix that travel."""
    return np.tri(width, dtype=np.bool_)


def fit_binary_ldas(
    groups: ClassMeans,
    gram: Real,
    group_weights: Real,
    shrinkages: Sequence[float],
    widths: Sequence[int],
    gram_noise: float = 0,
) -> tuple[Real, Real]:
    """As `fit_lda`, for each finding's presence against its absence, the two being equally likely.

    All share the covariance of all images, from which each takes out its own part.
    """
    width, images = groups.means.shape[1], max(groups.counts[-1], 1)
    covariance = -images * np.outer(groups.means[-1], groups.means[-1])
    covariance[triangle(width)] += gram / group_weights[-1]
    values, directions = _spectrum(covariance / images, widths)
    values, ridges = _denoise(values, gram_noise / (group_weights[-1] * images), shrinkages)
    counts, noise = groups.counts[:-1].reshape(2, -1), groups.noise[:-1].reshape(2, -1)
    having, lacking = groups.means[:-1].reshape(2, -1, width)
    is_known = np.asarray(counts.all(0))
    rotated = (having - lacking) @ directions * is_known[:, None]
    between = counts.prod(0) / np.maximum(counts.sum(0), 1) / images
    found, biases = [], []
    for ridge in ridges:
        inverse = 1 / (values + ridge)
        # Noise would pass for distance between the two means, so under privacy none is taken out.
        within = np.maximum(1 - between * (rotated**2 @ inverse) * (gram_noise == 0), 1e-3)
        own = (rotated * inverse) @ directions.T / within[:, None]
        error = _mean_error(values, inverse, counts, noise)
        bias = (error[0] - error[1] - (own * (having + lacking)).sum(1)) / 2
        found.append(own)
        biases.append(np.where(is_known, bias, np.where(counts[0] > 0, -NEVER, NEVER)))
    return np.array(found), np.array(biases)


def _denoise(values: Real, noise: float, shrinkages: Sequence[float]) -> tuple[Real, list[float]]:
    """The eigenvalues without the noise, and what each shrinkage adds to them."""
    # Noise alone has eigenvalues up to this edge, and moves a true one, t, to t + edge² / 4t.
    edge = noise * np.sqrt(2 * len(values))
    values = (values > edge) * (values + np.sqrt(np.maximum(values**2 - edge**2, 0))) / 2
    # Under privacy the features have about unit length.
    mean = 1 / len(values) if noise else max(values.mean(), _LEAST_VARIANCE / len(values))
    return values, [shrinkage * mean + edge / 2 for shrinkage in shrinkages]


def _mean_error(values: Real, inverse: Real, counts: Real, noise: Real) -> Real:
    """How much too far from every new image a mean lies that is noised, or of few images."""
    sampling = _ALLOWANCE * (values @ inverse) / (counts + _DAMPING_IMAGES)
    return np.asarray(noise**2 * inverse.sum() + sampling)


def _spectrum(covariance: Real, widths: Sequence[int]) -> tuple[Real, Real]:
    """Of its lower triangle, after the vectors of `widths` are scaled to vary alike."""
    parts = np.split(covariance.diagonal(), np.cumsum(widths)[:-1])
    spreads = np.array([max(part.sum(), _LEAST_VARIANCE) for part in parts])
    scales = np.repeat(np.sqrt(spreads.mean() / spreads), widths)
    covariance *= np.outer(scales, scales)
    values, directions = np.linalg.eigh(covariance, UPLO="L")
    return values, directions * scales[:, None]


def fit_lda(
    classes: ClassMeans,
    gram: Real,
    class_weights: Real,
    shrinkages: Sequence[float],
    widths: Sequence[int],
    gram_noise: float = 0,
) -> tuple[Real, Real]:
    """Weights (shrinkages, classes, width) and biases, with every class equally likely.

    The features are several vectors of `widths`, which are scaled to vary alike within the
    classes. A shrinkage adds that many mean eigenvalues to their covariance.
    """
    means, centre, width = classes.means, classes.centre, classes.means.shape[1]
    weights = class_weights * classes.counts
    covariance = -(means.T * weights) @ means
    covariance[triangle(width)] += gram
    values, directions = _spectrum(covariance / weights.sum(), widths)
    values, ridges = _denoise(values, gram_noise / weights.sum(), shrinkages)
    rotated = (means - centre) @ directions
    found, biases = [], []
    for ridge in ridges:
        inverse = 1 / (values + ridge)
        own = (rotated * inverse) @ directions.T * classes.present[:, None]
        error = _mean_error(values, inverse, classes.counts, classes.noise)
        bias = (error - (own * (means + centre)).sum(1)) / 2
        found.append(own)
        biases.append(np.where(classes.present, bias, NEVER))
    return np.array(found), np.array(biases)
