"""Sums over a site's frozen features, of unit length each: which there are, and their shapes.

mean     `counts` by class, and the `sum` of all. A private study centres the next sums on it.
classes  `counts` and `sums` by class.
moments  Those, and one triangle of the `gram` matrix, with a weight for each class's images.
losses   Of candidate classifiers at each temperature, on validation images.
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedprompt.common.tasks.base import Task

SumKind = Literal["mean", "classes", "moments", "losses"]
Shapes = dict[str, tuple[int, ...]]

TEMPERATURES = tuple(2 ** (step / 2) for step in range(-6, 17))
MOST_CANDIDATES = 16
# Under privacy an image's weight in the Gram matrix is taken from that in its class's sum.
MOST_PRIVATE_WEIGHT = 0.9
# And its count takes this share of its length.
PRIVATE_COUNT_LENGTH = 0.2


def sent_shapes(kind: SumKind, classes: int, width: int, candidates: int = 0) -> Shapes:
    """`classes` is the task's number of `groups`."""
    if kind == "losses":
        return {"losses": (candidates, len(TEMPERATURES))}
    if kind == "mean":
        return {"counts": (classes,), "sum": (width,)}
    gram: Shapes = {"gram": (width * (width + 1) // 2,)} if kind == "moments" else {}
    return {"counts": (classes,), "sums": (classes, width)} | gram


def asked_shapes(
    kind: SumKind, task: Task, width: int, candidates: int, is_private: bool
) -> Shapes:
    """Of the tensors that come with a request."""
    classes = len(task.classes)
    shapes: Shapes = {"class_weights": (task.groups,)} if kind in ("moments", "losses") else {}
    if kind == "losses":
        return shapes | {"weights": (candidates, classes, width), "bias": (candidates, classes)}
    return shapes | ({"centre": (width,), "radius": (1,)} if is_private and kind != "mean" else {})


def triangle(width: int) -> NDArray[np.bool_]:
    """The entries of a Gram matrix that travel."""
    return np.tri(width, dtype=np.bool_)
