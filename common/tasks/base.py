"""What every task provides. `client/task.py` adds the part that needs PyTorch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from fedprompt.common.statistics.discriminant import ClassMeans
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.tasks.scores import TIERS, Cell, Confusion, tiers

TaskName = Literal["single-label", "multi-label"]
Targets = NDArray[np.int64]
Mask = NDArray[np.bool_]


class Labelled(Protocol):
    @property
    def label(self) -> str: ...
    @property
    def findings(self) -> tuple[str, ...]: ...
    @property
    def unknown(self) -> tuple[str, ...]: ...


@dataclass(frozen=True)
class Prediction:
    """What a model says of one case."""

    path: str
    # With several findings per image, they are joined by a bar, and it is empty without any.
    label: str
    probabilities: dict[str, float]
    logits: dict[str, float]
    # Only for a model with an operating point.
    flagged: bool | None = None
    # Only where uncertainty was asked for.
    candidates: tuple[str, ...] | None = None
    unfamiliar: bool | None = None
    # Only of DICOM. Those of a case of several studies or series are joined by a bar.
    study_uid: str | None = None
    series_uid: str | None = None
    # Only where heat maps were asked for.
    heatmap: Path | None = None


@dataclass(frozen=True)
class Task(ABC):
    """The targets, activation, decisions and scores of one kind of classification.

    Logits are (..., images, classes). Targets and decisions have a row for each image.
    """

    classes: Sequence[str]
    name: ClassVar[TaskName]
    # The score that a report opens with, and its word for what a model does with a class.
    main_score: ClassVar[str]
    verb: ClassVar[str]
    # Balanced accuracy averages each class's sensitivity (1), or also its specificity (2).
    balanced_rates: ClassVar[int]

    @property
    @abstractmethod
    def groups(self) -> int:
        """How many sets of images are counted and summed separately."""

    @property
    @abstractmethod
    def chance(self) -> float:
        """The balanced accuracy of guessing."""

    @abstractmethod
    def encode_targets(self, samples: Iterable[Labelled]) -> Targets:
        """The targets of images that the task `covers`."""

    @abstractmethod
    def positives(self, targets: Targets) -> Mask:
        """(images, classes): whether each image has each class."""

    @abstractmethod
    def known(self, targets: Targets) -> Mask:
        """(images, classes): whether the label says so either way."""

    @abstractmethod
    def members(self, targets: Targets) -> Mask:
        """(images, groups): whether each image belongs to each group."""

    @abstractmethod
    def confusion(self, targets: Iterable[Any], decisions: Iterable[Any]) -> Confusion:
        """The confusion counts over the groups, which a site reports and which add over sites."""

    @abstractmethod
    def confusion_blocks(self) -> list[Mask]:
        """The cells of a confusion matrix that can hold a count, as masks of (groups, groups).

        Noised counts keep the sum of each block, so that the scores stay unbiased.
        """

    @abstractmethod
    def image_count(self, sizes: NDArray[Any]) -> int:
        """How many images there are, given the (groups,) sizes."""

    @staticmethod
    @abstractmethod
    def decisions(logits: Real) -> Targets:
        """The labels that a model gives, in the form of targets."""

    @staticmethod
    @abstractmethod
    def log_probabilities(logits: Real) -> Real:
        """The logarithm of the activation, in the shape of `logits`."""

    @staticmethod
    @abstractmethod
    def log_odds(logits: Real) -> Real:
        """(images, classes): the log-odds of each class against its absence."""

    @staticmethod
    @abstractmethod
    def logits_for(probabilities: Real) -> Real:
        """The inverse of the activation."""

    @abstractmethod
    def calibration_losses(self, logits: Real, targets: Targets, most: float) -> tuple[Real, Real]:
        """(candidates,) twice, for (candidates, images, classes), with no term above `most`.

        They are the summed loss for the true labels, and for uniform ones to smooth them with.
        """

    @abstractmethod
    def confidences(self, logits: Real, targets: Targets) -> tuple[Real, Mask]:
        """For each answer that is judged, its probability and whether it is right."""

    @abstractmethod
    def judged(self, targets: Targets) -> Mask:
        """(images, classes): the entries that accuracy counts."""

    @abstractmethod
    def most_squared_error(self, targets: Targets) -> Targets:
        """(images,): the largest squared distance that probabilities can have from the label."""

    @property
    def brier_scale(self) -> int:
        """Turns a share of `most_squared_error` into the Brier score as scikit-learn gives it."""
        return 1

    def covers(self, sample: Labelled) -> bool:
        """Whether an image can be scored on these classes."""
        return True

    def class_confusion(self, statistic: Confusion) -> list[Cell]:
        """The cells of a confusion matrix of the classes, if the task has one."""
        return []

    def total_count(self, counts: Real) -> float:
        """How many there are in all, from the number in each group."""
        return float(counts.sum())

    def class_indices(self, labels: Iterable[str]) -> list[int]:
        """The index of each named class."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        return [numbers[label] for label in labels]

    @property
    @abstractmethod
    def groups_per_image(self) -> int:
        """The most groups that one image is in, which sets the noise that private sums need."""

    @abstractmethod
    def summed_sets(self, targets: Targets) -> Mask:
        """(images, sets): every set of images whose sum follows from the sums of the groups."""

    @abstractmethod
    def covariance_sizes(self, counts: Real) -> Real:
        """(groups,), from counts by class: the sizes by which groups weigh less in a covariance."""

    @abstractmethod
    def anchors(self, means: ClassMeans) -> tuple[Real, Real]:
        """(classes, width) and the centre (width,): a logit is an anchor times (x - centre)."""

    @abstractmethod
    def fit_lda(self, means: ClassMeans, *rest: Any) -> tuple[Real, Real]:
        """With the arguments and the result of `discriminant.fit_lda`."""

    def fits(self, statistic: Confusion) -> bool:
        """Whether the counts name only groups that exist."""
        return all(max(true, guess) < self.groups for true, guess, _ in statistic.cells)

    def label_counts(self, samples: Iterable[Labelled]) -> tuple[int, ...]:
        """How many images have each class."""
        targets = self.encode_targets(filter(self.covers, samples))
        return tuple(self.positives(targets).sum(0).tolist())

    def scores(
        self, statistic: Confusion, train_counts: Sequence[int] | None = None
    ) -> dict[str, Any]:
        """Means run over the classes that have images. A score without images is `None`.

        With `train_counts` of each class, it also gives the recall of head, mid and tail.
        """
        classes, margins = self.classes, statistic.margins(self.groups)
        # Row 0 is the images with each class, and row 1, if there is one, those without it.
        support, predicted, correct = (
            each[: self.balanced_rates * len(classes)].reshape(self.balanced_rates, -1)
            for each in margins
        )
        has_all, present = support.all(0), np.flatnonzero(support[0]).tolist()
        recall = {i: float(correct[0, i] / support[0, i]) for i in present}
        f1 = {i: float(2 * correct[0, i] / (support[0, i] + predicted[0, i])) for i in present}
        tier_of = tiers(train_counts) if train_counts else [""] * len(classes)
        return {
            "images": self.image_count(margins[0]),
            "accuracy": float(correct.sum() / support.sum()) if support.any() else None,
            "balanced_accuracy": _mean(
                (correct[:, has_all] / support[:, has_all]).ravel().tolist()
            ),
            "macro_f1": _mean(list(f1.values())),
            **{tier: _mean([recall[i] for i in present if tier_of[i] == tier]) for tier in TIERS},
            "per_class": {
                classes[i]: {"images": int(support[0, i]), "recall": recall[i], "f1": f1[i]}
                for i in present
            },
        }


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
