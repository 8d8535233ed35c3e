"""Counts in which each patient weighs 1, and noised confusion counts."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedprompt.client.data.dataset import Sample
from fedprompt.client.data.splitting import split_unit
from fedprompt.client.privacy import randomness
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.tasks.base import Task
from fedprompt.common.tasks.scores import Confusion


def patient_weights(samples: Sequence[Sample]) -> Real:
    """(images,): 1 over the number of its patient's images.

    A patient then adds to a weighted sum the mean of what their images would add. That is no longer
    than the longest of those, so the sensitivity to a patient is that to one image.
    """
    patients = [split_unit(sample) for sample in samples]
    images = Counter(patients)
    return np.array([1 / images[patient] for patient in patients])


def patient_label_counts(samples: Sequence[Sample], task: Task) -> list[float]:
    """(classes,): how many patients have each class, each by the share of their images with it."""
    return list(patient_weights(samples) @ task.positives(task.encode_targets(samples)))


def patient_confusion(samples: Sequence[Sample], decisions: Sequence[Any], task: Task) -> Real:
    """(groups, groups). One patient moves it by at most the root of `task.groups_per_image`."""
    matrix, weights = np.zeros((task.groups, task.groups)), patient_weights(samples)
    targets, decided = task.encode_targets(samples), np.array(decisions)
    for weight in np.unique(weights):
        own = weights == weight
        for true, guess, count in task.confusion(targets[own], decided[own]).cells:
            matrix[true, guess] += weight * count
    return matrix


def noise_confusion(exact: Real, task: Task, multiplier: float) -> Confusion:
    """The Gaussian mechanism on a `patient_confusion`, made into whole counts again."""
    deviation = multiplier * task.groups_per_image**0.5
    noised = exact + randomness.gaussian(deviation, *exact.shape)
    counts = np.zeros(exact.shape, int)
    # Cutting each cell off at 0 would turn the noise of the many empty ones into wrong answers.
    for cells in task.confusion_blocks():
        counts[cells] = _round_keeping_sum(noised[cells])
    return Confusion([(i, j, int(counts[i, j])) for i, j in np.argwhere(counts).tolist()])


def _round_keeping_sum(values: Real) -> np.ndarray:
    """The nearest counts that are not negative and have the same sum, up to rounding."""
    falling = np.sort(values)[::-1]
    excess = (falling.cumsum() - max(values.sum(), 0)) / np.arange(1, len(values) + 1)
    projected = np.maximum(values - excess.max(), 0)
    return np.asarray(np.diff(np.rint(projected.cumsum()), prepend=0))
