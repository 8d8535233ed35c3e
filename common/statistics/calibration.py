"""A model's calibration: its temperature, thresholds and out-of-distribution detector."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator
from scipy.special import expit

from fedprompt.common.migrations import upgrade_calibration
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.tasks import TASKS
from fedprompt.common.tasks.base import Mask, Task, TaskName

Finite = Annotated[float, Field(allow_inf_nan=False)]
# No log-odds lie beyond this.
MOST_ODDS = 60.0


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class OperatingPoint(_Stored):
    """An image is flagged if the log-odds of the class `index` reach `log_odds`."""

    index: int = Field(ge=0)
    sensitivity: Finite
    log_odds: Finite

    @property
    def probability(self) -> float:
        return float(expit(self.log_odds))


class OodDetector(_Stored):
    """Finds out-of-distribution images by a Gaussian of the frozen features' random projections."""

    mean: tuple[Finite, ...]
    deviation: tuple[Finite, ...]
    directions: tuple[tuple[Finite, ...], ...]
    # Along each of the principal `directions`, and last along any other.
    variances: tuple[Finite, ...]
    # From this distance on, an image is reported as `unfamiliar`.
    log_distance: Finite = 0

    def log_distances(self, projections: Real) -> Real:
        """(images,): the log of the squared Mahalanobis distance per dimension."""
        standard = (projections - self.mean) / self.deviation
        principal = (standard @ np.reshape(self.directions, (-1, len(self.mean))).T) ** 2
        rest = np.maximum((standard**2).sum(1) - principal.sum(1), 0)
        squares = principal @ (1 / np.array(self.variances[:-1])) + rest / self.variances[-1]
        return np.asarray(np.log(squares / len(self.mean) + 1e-9))

    def is_outlier(self, projections: Real) -> Mask:
        """(images,) for (images, projections)."""
        return self.log_distances(projections) >= self.log_distance


class Calibration(_Stored):
    """Probabilities are the task's activation of logits / `temperature` + `offsets`.

    The label follows from the raw logits, which weigh the classes as training did.
    """

    task: TaskName = "single-label"
    temperature: float = Field(gt=0, allow_inf_nan=False)
    offsets: tuple[Finite, ...]
    # A class is a candidate if its log-odds reach its own of these.
    candidate_log_odds: tuple[Finite, ...] = ()
    operating_point: OperatingPoint | None = None
    familiarity: OodDetector | None = None
    # How many images it was fitted on, and notes on what they were too few for.
    images: int = 0
    notes: tuple[str, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, stored: Any) -> Any:
        return upgrade_calibration(stored) if isinstance(stored, dict) else stored

    @classmethod
    def identity(cls, task: Task) -> "Calibration":
        """The calibration that changes nothing."""
        return cls(task=task.name, temperature=1, offsets=(0,) * len(task.classes))

    def as_scored(self, folds: int) -> "Calibration":
        """A cross-validation would score thresholds on the patients that they were chosen on."""
        kept = self.model_dump(include={"task", "temperature", "offsets", "images", "notes"})
        return Calibration(**kept) if folds else self

    def fits(self, classes: int) -> bool:
        point = self.operating_point
        sizes = {len(self.offsets), len(self.candidate_log_odds) or classes}
        return sizes == {classes} and (point is None or point.index < classes)

    def record(self, classes: Sequence[str]) -> dict[str, Any]:
        """What a report says of it."""
        point = self.operating_point
        return {
            "images": self.images,
            "temperature": self.temperature,
            "operating_point": point
            and {
                "class": classes[point.index],
                "sensitivity": point.sensitivity,
                "probability": point.probability,
            },
            "notes": list(self.notes),
        }

    def apply(self, logits: Real) -> Real:
        """The calibrated logits. Here and below, `logits` are the model's, (images, classes)."""
        return logits / self.temperature + self.offsets

    def log_probabilities(self, logits: Real) -> Real:
        return TASKS[self.task].log_probabilities(self.apply(logits))

    def label_is_most_probable(self, logits: Sequence[float]) -> bool:
        """For one image's (classes,) logits. With several findings, it must hold for each."""
        decisions, raw = TASKS[self.task].decisions, np.array(logits)
        return bool(np.all(decisions(raw) == decisions(self.apply(raw))))

    def log_odds(self, logits: Real) -> Real:
        return TASKS[self.task].log_odds(self.apply(logits)).clip(-MOST_ODDS, MOST_ODDS)

    def candidates(self, logits: Real, predicted: Mask) -> Mask:
        """(images, classes): the conformal set, which always holds the `predicted` classes."""
        return predicted | (self.log_odds(logits) >= self.candidate_log_odds)
