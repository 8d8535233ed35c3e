"""Differential privacy and robust averaging. Either wraps any method."""

from typing import Annotated, Literal

from pydantic import Field

from fedprompt.common.settings.limits import Positive
from fedprompt.common.settings.section import Section

Epsilon = Annotated[float, Field(ge=0.1, le=1000)]
Delta = Annotated[float, Field(ge=1e-12, le=0.01)]

POLICY_PRESETS = ("default", "strict")


class PrivacySettings(Section):
    epsilon: Epsilon | None = None
    delta: Delta = 1e-5
    clip_norm: float = Field(default=1.0, ge=1e-6, le=1e6)
    clipping: Literal["whole", "per-layer"] = "whole"
    histogram_share: float = Field(default=0.25, ge=0.1, le=0.9)


class RobustSettings(Section):
    average: Literal["mean", "median", "trimmed-mean"] = "mean"
    trim: float = Field(default=0.2, gt=0, lt=0.5)
    max_norm: Positive | Literal["auto"] | None = None
    max_weight: float = Field(default=1.0, gt=0, le=1)
