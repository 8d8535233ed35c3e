"""Sums over a site's frozen features, which have unit length each. There are four kinds:

mean     `counts` by class, and the `sum` of all. A private study centres the next sums on it.
classes  `counts` and `sums` by class.
moments  Those, and one triangle of the `gram` matrix, with a weight for each class's images.
         Many features take two exchanges: see `statistics/short_gram.py`.
losses   Of candidate classifiers at each temperature, on validation images.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from fedprompt.common.files.storage import Arrays, Shapes
from fedprompt.common.queries.base import (
    CONTRIBUTION_FIELDS,
    Contribution,
    Disclosure,
    Layout,
    Query,
    Tensors,
    all_disclosing,
)
from fedprompt.common.settings.study import Study
from fedprompt.common.statistics import short_gram
from fedprompt.common.statistics.discriminant import triangle
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.wire.messages import Body, Count, Score, Scores, Spent, Summed

SumKind = Literal["mean", "classes", "moments", "losses"]

# All that a model is fitted to.
MOMENTS = ("counts", "sums", "gram")
TEMPERATURES = tuple(2 ** (step / 2) for step in range(-6, 17))
MOST_CANDIDATES = 16
# Under privacy an image's weight in the Gram matrix is taken from that in its class's sum.
MOST_PRIVATE_WEIGHT = 0.9
# And its count takes this share of its length, which leaves the rest to its features.
_COUNT_LENGTH = 0.2
_FEATURE_LENGTH = (1 - _COUNT_LENGTH**2) ** 0.5


class SumReply(Contribution, Summed):
    kind: SumKind
    # Of the vectors that make up an image's features.
    widths: tuple[Annotated[int, Field(gt=0, le=10**6)], ...] = Field(min_length=1, max_length=32)
    noise_multiplier: Spent | None = None


class SumQuery(Query):
    kind: SumKind
    # In a cross-validation, the one fold whose cases are summed.
    fold: Count | None = None

    reply_type = SumReply

    def reply_fields(self) -> Mapping[str, Disclosure]:
        own = dict.fromkeys(("kind", "widths", "noise_multiplier"), Disclosure.METADATA)
        return CONTRIBUTION_FIELDS | own

    def reply_tensors(self, layout: Layout) -> Tensors:
        shapes = sum_shapes(self.kind, self.study, layout.width, _candidates(layout))
        if is_short(self.kind, self.study, layout.width) and "scales" not in layout.given:
            shapes = short_gram.spread_shapes(layout.width)
        return all_disclosing(shapes, Disclosure.FEATURE_SUMS)

    def moduli(self, layout: Layout) -> dict[str, int]:
        return {"gram": short_gram.MODULUS} if "scales" in layout.given else {}

    def given_shapes(self, layout: Layout) -> Shapes:
        task, shapes = self.study.prediction_task, dict[str, tuple[int, ...]]()
        if self.kind in ("moments", "losses"):
            shapes["class_weights"] = (task.groups,)
        if self.kind == "losses":
            bias = (_candidates(layout), len(task.classes))
            shapes |= {"weights": (*bias, layout.width), "bias": bias}
        elif self.study.is_private and self.kind != "mean":
            shapes |= {"centre": (layout.width,), "radius": (1,)}
        elif is_short(self.kind, self.study, layout.width) and "scales" in layout.given:
            shapes["scales"] = (layout.width,)
        return shapes

    def echo(self) -> dict[str, Any]:
        return {"kind": self.kind}

    def sensitivities(self, given: Arrays) -> dict[str, Real | float]:
        """The deviation of each tensor's noise, for a Gaussian mechanism with a multiplier of 1.

        Divided by these, all that one image adds has a length of at most 1. An image of features
        z, no longer than 1, and of weight w adds 1 to the count and z to the sum of each of its
        groups, and w z z' to the Gram matrix. `triangle_sensitivity` goes with the latter.
        A patient adds the mean of what their images would, which is no longer.
        """
        groups = self.study.prediction_task.groups_per_image**0.5
        weights = given["class_weights"].astype(float) if self.kind == "moments" else np.zeros(1)
        return {
            "counts": groups / _COUNT_LENGTH,
            "sum": 1 / _FEATURE_LENGTH,
            "sums": groups / (_FEATURE_LENGTH * np.sqrt(1 - weights[:, None] ** 2)),
            "gram": 1 / _FEATURE_LENGTH,
        }


def triangle_sensitivity(width: int) -> Real:
    """An entry off the diagonal of a Gram matrix stands for two, and so needs less noise."""
    return np.asarray(1 / np.sqrt(2 - np.eye(width))[triangle(width)])


class LeaveOutReply(Body):
    without: Scores = Field(default_factory=dict)
    alone: Scores = Field(default_factory=dict)


class LeaveOutQuery(Query, Summed):
    """With all sites' total moments, a site scores a model of the others, and one of its own."""

    class_weights: tuple[Score, ...]
    shrinkage: float = Field(gt=0, allow_inf_nan=False)
    # Both get as much of the zero-shot classifier as the shared model, or it would flatter joining.
    zero_shot_weight: float = Field(ge=0, allow_inf_nan=False)

    reply_type = LeaveOutReply

    def reply_fields(self) -> Mapping[str, Disclosure]:
        return dict.fromkeys(("without", "alone"), Disclosure.OWN_SCORES)

    def given_shapes(self, layout: Layout) -> Shapes:
        shapes = sum_shapes("moments", self.study, layout.width)
        return {name: shapes[name] for name in MOMENTS}


def sum_shapes(kind: SumKind, study: Study, width: int, candidates: int = 0) -> Shapes:
    groups = study.prediction_task.groups
    if kind == "losses":
        return {"losses": (candidates, len(TEMPERATURES))}
    if kind == "mean":
        return {"counts": (groups,), "sum": (width,)}
    gram: Shapes = {"gram": (width * (width + 1) // 2,)} if kind == "moments" else {}
    spread = short_gram.spread_shapes(width) if is_short(kind, study, width) else {}
    return {"counts": (groups,), "sums": (groups, width)} | gram | spread


def is_short(kind: SumKind, study: Study, width: int) -> bool:
    """Whether the Gram matrix travels in fewer bits. A private study has few features anyway."""
    return kind == "moments" and width > short_gram.MOST_EXACT_WIDTH and not study.is_private


def upload_bytes(kind: SumKind, study: Study, width: int) -> int:
    """Of a site's tensors, in both exchanges if there are two."""
    sizes = {name: 8 * math.prod(shape) for name, shape in sum_shapes(kind, study, width).items()}
    if not is_short(kind, study, width):
        return sum(sizes.values())
    sizes["gram"] = sizes["gram"] * short_gram.BITS // 64
    return sum(sizes.values()) + sum(sizes[name] for name in short_gram.spread_shapes(width))


def needed_sums(study: Study) -> list[SumKind]:
    """Losses get no noise, so a private study may not ask for them."""
    if not study.sums_features:
        return []
    if study.fold_count:
        return ["moments"]
    if study.spec.sums_features:
        return ["moments", "mean" if study.is_private else "losses"]
    return ["classes", "mean"] if study.is_private else ["classes"]


def _candidates(layout: Layout) -> int:
    return min(len(layout.given.get("bias", ())), MOST_CANDIDATES)
