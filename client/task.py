"""The loss of a task, and what its logits mean."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedprompt.client.data.dataset import Sample
from fedprompt.common.statistics.task import Task


class SiteTask(Task):
    def targets_of(self, samples: Iterable[Sample]) -> Tensor:
        return torch.tensor(self.targets(sample.label for sample in samples), dtype=torch.long)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """(..., images) for logits of (..., images, classes)."""
        targets = targets.expand(logits.shape[:-1])
        losses = cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="none")
        return losses.view_as(targets)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def decisions(self, logits: Tensor) -> list[int]:
        return logits.argmax(-1).tolist()
