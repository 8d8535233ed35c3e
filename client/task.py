"""The loss of a task, and what its logits mean."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from fedprompt.client.data.dataset import Sample
from fedprompt.common.tasks.multi_label import UNKNOWN, MultiLabel
from fedprompt.common.tasks.single_label import SingleLabel


class TorchTask(SingleLabel):
    def target_tensor(self, samples: Iterable[Sample]) -> Tensor:
        return torch.from_numpy(self.encode_targets(samples))

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """(..., images) for logits of (..., images, classes)."""
        targets = targets.expand(logits.shape[:-1])
        losses = cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="none")
        return losses.view_as(targets)

    def weighted_loss(
        self, logits: Tensor, targets: Tensor, weights: Tensor, most: float
    ) -> Tensor:
        """Summed over the images, with a weight for each group, and no term above `most`."""
        return self.losses(logits, targets).clamp(max=most) @ weights[targets]

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def decisions(self, logits: Tensor) -> list[Any]:
        return logits.argmax(-1).tolist()


class TorchMultiLabel(MultiLabel, TorchTask):
    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return _terms(logits, targets).sum(-1)

    def weighted_loss(
        self, logits: Tensor, targets: Tensor, weights: Tensor, most: float
    ) -> Tensor:
        present, absent = weights[:-1].view(2, -1)
        terms = _terms(logits, targets).clamp(max=most)
        return (terms * torch.where(targets == 1, present, absent)).sum((-2, -1))

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def decisions(self, logits: Tensor) -> list[Any]:
        return (logits > 0).long().tolist()


def site_task(classes: Sequence[str], is_multi: bool) -> TorchTask:
    return (TorchMultiLabel if is_multi else TorchTask)(classes)


def _terms(logits: Tensor, targets: Tensor) -> Tensor:
    present = (targets == 1).to(logits.dtype).expand_as(logits)
    losses = binary_cross_entropy_with_logits(logits, present, reduction="none")
    return losses * (targets != UNKNOWN)
