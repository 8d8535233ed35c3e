"""Any number of findings for each image."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_expit, logit

from fedprompt.common.statistics.discriminant import ClassMeans, fit_binary_ldas
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.tasks.base import Labelled, Mask, Targets, Task
from fedprompt.common.tasks.scores import Confusion

UNKNOWN = -1


class MultiLabel(Task):
    """Targets are (images, classes): a finding is present (1), absent (0) or `UNKNOWN`.

    The groups are the images with each finding, then those without each, and last all images.
    """

    # Most findings are absent from most images, so plain accuracy would flatter a model.
    name, main_score, verb, balanced_rates = "multi-label", "balanced_accuracy", "finds", 2

    @property
    def groups(self) -> int:
        return 2 * len(self.classes) + 1

    @property
    def chance(self) -> float:
        return 0.5

    def encode_targets(self, samples: Iterable[Labelled]) -> Targets:
        rows = [
            [
                UNKNOWN if name in sample.unknown else name in sample.findings
                for name in self.classes
            ]
            for sample in samples
        ]
        return np.array(rows, np.int64).reshape(-1, len(self.classes))

    def positives(self, targets: Targets) -> Mask:
        return np.asarray(targets == 1)

    def known(self, targets: Targets) -> Mask:
        return np.asarray(targets != UNKNOWN)

    judged = known

    def members(self, targets: Targets) -> Mask:
        return np.column_stack([targets == 1, targets == 0, np.ones(len(targets), bool)])

    @property
    def groups_per_image(self) -> int:
        return len(self.classes) + 1

    def total_count(self, counts: Real) -> float:
        return float(counts[-1])

    def summed_sets(self, targets: Targets) -> Mask:
        return np.column_stack([self.members(targets), targets == UNKNOWN])

    def covariance_sizes(self, counts: Real) -> Real:
        """All images weigh the same."""
        return np.ones(self.groups)

    def anchors(self, means: ClassMeans) -> tuple[Real, Real]:
        return means.findings_anchors()

    def fit_lda(self, means: ClassMeans, *rest: Any) -> tuple[Real, Real]:
        return fit_binary_ldas(means, *rest)

    def confusion(self, targets: Iterable[Any], decisions: Iterable[Any]) -> Confusion:
        count = len(self.classes)
        true, said = (np.array([*each], int).reshape(-1, count) for each in (targets, decisions))
        own = (np.where(each == 1, 0, count) + np.arange(count) for each in (true, said))
        every = [2 * count] * len(true)
        return Confusion.of(*(groups[true != UNKNOWN].tolist() + every for groups in own))

    def confusion_blocks(self) -> list[Mask]:
        """The right answers, the wrong ones, and the number of images."""
        count = len(self.classes)
        right, wrong, images = np.zeros((3, self.groups, self.groups), bool)
        groups = np.arange(2 * count)
        right[groups, groups] = wrong[groups, np.roll(groups, count)] = images[-1, -1] = True
        return [right, wrong, images]

    def image_count(self, sizes: NDArray[Any]) -> int:
        return int(sizes[-1])

    @staticmethod
    def decisions(logits: Real) -> Targets:
        return (logits > 0).astype(np.int64)

    @staticmethod
    def log_probabilities(logits: Real) -> Real:
        return np.asarray(log_expit(logits))

    @staticmethod
    def log_odds(logits: Real) -> Real:
        return logits

    @staticmethod
    def logits_for(probabilities: Real) -> Real:
        return np.asarray(logit(probabilities))

    def calibration_losses(self, logits: Real, targets: Targets, most: float) -> tuple[Real, Real]:
        margins = np.where(targets == 1, logits, -logits)[:, self.known(targets)]
        right, wrong = (np.minimum(-log_expit(x), most).sum(1) for x in (margins, -margins))
        return right, (right + wrong) / 2

    def confidences(self, logits: Real, targets: Targets) -> tuple[Real, Mask]:
        """Each known finding is a case of two classes."""
        known = self.known(targets)
        present = np.exp(log_expit(logits[known]))
        return np.maximum(present, 1 - present), (present > 0.5) == (targets[known] == 1)

    def most_squared_error(self, targets: Targets) -> Targets:
        return np.asarray(self.known(targets).sum(1))
