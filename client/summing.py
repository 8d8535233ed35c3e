"""Adds up a site's frozen features in float64, as `statistics/feature_sums.py` lays out."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fedprompt.client.data.dataset import Sample
from fedprompt.client.inference import BATCH_SIZE
from fedprompt.client.learners.base import Learner, Tensors
from fedprompt.client.privacy import randomness
from fedprompt.common.observer import Advanced
from fedprompt.common.statistics.feature_sums import (
    PRIVATE_COUNT_LENGTH,
    TEMPERATURES,
    SumKind,
    triangle,
)
from fedprompt.common.statistics.fixed_point import Real

# So many images' products are added at a time. With fewer, memory sets the pace.
_PIECE = 16 * BATCH_SIZE
# One mislabelled image must not choose the model.
_MOST_LOSS = 8.0


def summed(
    kind: SumKind, learner: Learner, samples: Sequence[Sample], given: Tensors, advanced: Advanced
) -> dict[str, Real]:
    given = {name: value.double() for name, value in given.items()}
    pieces = _pieces(learner, samples, advanced)
    if kind == "losses":
        return {"losses": _losses(learner, pieces, given).cpu().numpy()}
    zeros = torch.zeros((), dtype=torch.float64, device=learner.backbone.device.kind).new_zeros
    classes, width = learner.task.groups, learner.summed_width
    counts, sums = zeros(classes), zeros(classes, width)
    gram = zeros(width, width) if kind == "moments" else None
    for features, targets in pieces:
        if learner.study.is_private:
            features = _bounded((features - given.get("centre", 0)) / given.get("radius", 1))
        members = features.new_tensor(learner.task.members(targets.cpu().numpy()).T)
        counts += members.sum(1)
        sums += members @ features
        if gram is not None:
            weights = 1 if learner.task.is_multi else given["class_weights"][targets]
            gram.addmm_(features.T * weights, features)
    found = {"counts": counts} | ({"sum": sums.sum(0)} if kind == "mean" else {"sums": sums})
    arrays = {name: value.cpu().numpy() for name, value in found.items()}
    return arrays if gram is None else arrays | {"gram": gram.cpu().numpy()[triangle(width)]}


def noised(sums: dict[str, Real], class_weights: Real | None, multiplier: float) -> dict[str, Real]:
    """The Gaussian mechanism. Each sum is counted at a scale, so that an image adds a length of 1.

    An image of features z, no longer than 1, and of weight w adds 1 to a count, z to a sum and
    w z z' to the Gram matrix, in which each entry off the diagonal stands for two.
    """
    rest = (1 - PRIVATE_COUNT_LENGTH**2) ** 0.5
    scales: dict[str, float | Real] = {"counts": PRIVATE_COUNT_LENGTH, "sum": rest, "sums": rest}
    if class_weights is not None:
        width = sums["sums"].shape[1]
        scales["sums"] = rest * np.sqrt(1 - class_weights[:, None] ** 2)
        scales["gram"] = rest * np.sqrt(2 - np.eye(width))[triangle(width)]
    return {
        name: value + randomness.gaussian(multiplier, *value.shape) / scales[name]
        for name, value in sums.items()
    }


def _pieces(
    learner: Learner, samples: Sequence[Sample], advanced: Advanced
) -> Iterator[tuple[Tensor, Tensor]]:
    batches = [samples[at : at + BATCH_SIZE] for at in range(0, len(samples), BATCH_SIZE)]
    held: list[Tensor] = []
    start = done = 0
    for batch in learner.encoder.ahead(batches, learner.need):
        with torch.no_grad():
            held.append(learner.summed_features(batch).double())
        advanced(done := done + len(batch), len(samples))
        if done - start >= _PIECE or done == len(samples):
            targets = learner.task.target_tensor(samples[start:done])
            yield torch.cat(held), learner.backbone.device.put(targets)
            held, start = [], done


def _bounded(features: Tensor) -> Tensor:
    """What is not finite counts for nothing, or one image would mark the whole sum."""
    lengths: Tensor = torch.linalg.vector_norm(features, dim=1, keepdim=True)
    return (features / lengths.clamp(min=1)).nan_to_num(0, 0, 0)


def _losses(learner: Learner, pieces: Iterator[tuple[Tensor, Tensor]], given: Tensors) -> Tensor:
    weights, bias = given["weights"], given["bias"]
    total = weights.new_zeros(len(weights), len(TEMPERATURES))
    for features, targets in pieces:
        logits = features @ weights.mT + bias[:, None]  # (candidates, images, classes)
        for index, temperature in enumerate(TEMPERATURES):
            total[:, index] += learner.task.weighted_loss(
                logits / temperature, targets, given["class_weights"], _MOST_LOSS
            )
    return total
