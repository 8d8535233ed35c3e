"""One class for each image."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from fedprompt.common.statistics.discriminant import ClassMeans, fit_lda
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.tasks.base import Labelled, Mask, Targets, Task
from fedprompt.common.tasks.scores import Cell, Confusion


class SingleLabel(Task):
    """Targets are (images,) class indices, and the groups are the classes."""

    name, main_score, verb, balanced_rates = "single-label", "accuracy", "predicts", 1

    @property
    def groups(self) -> int:
        return len(self.classes)

    @property
    def chance(self) -> float:
        return 1 / len(self.classes)

    def encode_targets(self, samples: Iterable[Labelled]) -> Targets:
        return np.array(self.class_indices(sample.label for sample in samples), np.int64)

    def positives(self, targets: Targets) -> Mask:
        return np.asarray(targets[:, None] == np.arange(len(self.classes)))

    members = judged = positives

    def known(self, targets: Targets) -> Mask:
        return np.ones((len(targets), len(self.classes)), bool)

    @property
    def groups_per_image(self) -> int:
        return 1

    def summed_sets(self, targets: Targets) -> Mask:
        return self.members(targets)

    def covariance_sizes(self, counts: Real) -> Real:
        return counts

    def anchors(self, means: ClassMeans) -> tuple[Real, Real]:
        return means.anchors(), means.centre

    def fit_lda(self, means: ClassMeans, *rest: Any) -> tuple[Real, Real]:
        return fit_lda(means, *rest)

    def confusion(self, targets: Iterable[Any], decisions: Iterable[Any]) -> Confusion:
        return Confusion.of(map(int, targets), map(int, decisions))

    def confusion_blocks(self) -> list[Mask]:
        """The right answers, and the wrong ones."""
        right = np.eye(self.groups, dtype=bool)
        return [right, ~right]

    def image_count(self, sizes: NDArray[Any]) -> int:
        return int(sizes.sum())

    @staticmethod
    def decisions(logits: Real) -> Targets:
        return np.asarray(logits.argmax(-1))

    @staticmethod
    def log_probabilities(logits: Real) -> Real:
        return np.asarray(log_softmax(logits, axis=-1))

    @staticmethod
    def log_odds(logits: Real) -> Real:
        logs = log_softmax(logits, axis=-1)
        is_top = np.arange(logs.shape[1]) == logs.argmax(1)[:, None]
        # 1 - p has no digits left where p is near 1, which only the most probable class can be.
        others = np.where(is_top, 0, np.exp(logs))
        rest = np.where(is_top, others.sum(1, keepdims=True), 1 - others)
        return np.asarray(logs - np.log(rest + 1e-300))

    @staticmethod
    def logits_for(probabilities: Real) -> Real:
        return np.log(probabilities)

    def calibration_losses(self, logits: Real, targets: Targets, most: float) -> tuple[Real, Real]:
        losses = np.minimum(-self.log_probabilities(logits), most)
        return losses[:, self.positives(targets)].sum(1), losses.mean(2).sum(1)

    def confidences(self, logits: Real, targets: Targets) -> tuple[Real, Mask]:
        logs = self.log_probabilities(logits)
        return np.exp(logs.max(1)), logs.argmax(1) == targets

    def most_squared_error(self, targets: Targets) -> Targets:
        return np.full(len(targets), 2)

    @property
    def brier_scale(self) -> int:
        return 2 if len(self.classes) > 2 else 1

    def covers(self, sample: Labelled) -> bool:
        return sample.label in self.classes

    def class_confusion(self, statistic: Confusion) -> list[Cell]:
        return statistic.cells
