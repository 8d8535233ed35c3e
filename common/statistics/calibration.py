"""What a model has learned on validation images: how far to trust its own logits."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator
from scipy.special import expit, log_expit, log_softmax

from fedprompt.common.statistics.fixed_point import Real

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
    """A Gaussian of random projections of the frozen features: a few directions, and the rest."""

    mean: tuple[Finite, ...]
    deviation: tuple[Finite, ...]
    directions: tuple[tuple[Finite, ...], ...]
    # Along each direction, and then along any other.
    variances: tuple[Finite, ...]
    # An image further away is unfamiliar.
    log_distance: Finite = 0

    def log_distances(self, signals: Real) -> Real:
        """Of the mean square, in standard deviations."""
        standard = (signals - self.mean) / self.deviation
        along = (standard @ np.reshape(self.directions, (-1, len(self.mean))).T) ** 2
        rest = np.maximum((standard**2).sum(1) - along.sum(1), 0)
        squares = along @ (1 / np.array(self.variances[:-1])) + rest / self.variances[-1]
        return np.asarray(np.log(squares / len(self.mean) + 1e-9))


class Calibration(_Stored):
    """Probabilities are the softmax of logits / `temperature` + `offsets`.

    The label stays the class of the largest logit, which weighs the classes as training did.
    """

    # With several findings an image, each has its own sigmoid, and is named above a logit of 0.
    is_multi: bool = False
    temperature: float = Field(gt=0, allow_inf_nan=False)
    offsets: tuple[Finite, ...]
    # A class is a candidate if its log-odds reach its own of these.
    candidate_log_odds: tuple[Finite, ...] = ()
    operating_point: OperatingPoint | None = None
    familiarity: OodDetector | None = None
    # How many it was fitted on, and what they were too few for.
    images: int = 0
    notes: tuple[str, ...] = ()

    @field_validator("familiarity", mode="before")
    @classmethod
    def _of_features(cls, stored: Any) -> Any:
        """A stored one may have been fitted to logits, which misses half of foreign images."""
        if not isinstance(stored, dict) or "has_features" not in stored:
            return stored
        rest = {key: value for key, value in stored.items() if key != "has_features"}
        return rest if stored["has_features"] else None

    @classmethod
    def none(cls, classes: int, is_multi: bool = False) -> "Calibration":
        return cls(is_multi=is_multi, temperature=1, offsets=(0,) * classes)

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

    def log_probabilities(self, logits: Real) -> Real:
        scaled = logits / self.temperature + self.offsets
        return np.asarray(log_expit(scaled) if self.is_multi else log_softmax(scaled, axis=-1))

    def named(self, logits: Real) -> np.ndarray:
        """(images, classes): the label."""
        if self.is_multi:
            return logits > 0
        return np.asarray(np.arange(logits.shape[1]) == logits.argmax(1)[:, None])

    def log_odds(self, logits: Real) -> Real:
        """(images, classes), each class against the rest."""
        if self.is_multi:
            return np.clip(logits / self.temperature + self.offsets, -MOST_ODDS, MOST_ODDS)
        logs = self.log_probabilities(logits)
        is_top = np.arange(logs.shape[1]) == logs.argmax(1)[:, None]
        # 1 - p has no digits left where p is near 1, which only the most probable class can be.
        others = np.where(is_top, 0, np.exp(logs))
        rest = np.where(is_top, others.sum(1, keepdims=True), 1 - others)
        return np.asarray((logs - np.log(rest + 1e-300)).clip(-MOST_ODDS, MOST_ODDS))

    def candidates(self, logits: Real) -> np.ndarray:
        """(images, classes). The label is always among them."""
        return np.asarray(self.named(logits) | (self.log_odds(logits) >= self.candidate_log_odds))
