"""The part of each task that needs PyTorch: its loss, and its activation for an ONNX graph."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize, one_hot

from fedprompt.common.tasks.base import Labelled, Task
from fedprompt.common.tasks.multi_label import UNKNOWN, MultiLabel
from fedprompt.common.tasks.single_label import SingleLabel


class TorchTask(Task):
    # Texts that follow the classes' own, for `relative_text` to measure them against.
    reference_classes: ClassVar[tuple[str, ...]] = ()

    def target_tensor(self, samples: Iterable[Labelled]) -> Tensor:
        return torch.from_numpy(self.encode_targets(samples))

    def relative_text(self, text: Tensor) -> Tensor:
        """(..., classes, features), from the text features of classes and `reference_classes`."""
        return text[..., :-1, :] - text[..., -1:, :] if self.reference_classes else text

    @abstractmethod
    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """(..., images) for logits of (..., images, classes)."""

    @abstractmethod
    def weighted_loss(
        self, logits: Tensor, targets: Tensor, weights: Tensor, most: float
    ) -> Tensor:
        """(...): summed over the images with (groups,) `weights`, and no term above `most`."""

    @abstractmethod
    def balanced_weights(self, sizes: Tensor) -> Tensor:
        """(groups,): the weights with which groups of these sizes count the same in the loss."""

    @abstractmethod
    def prior_logits(self, present: Tensor, absent: Tensor) -> Tensor:
        """(classes,): the logits that follow from the counts of images with and without each."""

    @abstractmethod
    def share_logits(self, present: Tensor, images: int) -> Tensor:
        """(classes,): what a personal model adds to its logits, for these counts of its `images`.

        One is added to each count, so that a class which the site has not seen stays possible.
        """

    @abstractmethod
    def multi_hot(self, targets: Tensor) -> Tensor:
        """(images, classes): 1.0 where an image has a class, and otherwise 0.0."""

    @abstractmethod
    def target_directions(self, targets: Tensor, directions: Tensor) -> Tensor:
        """(images, features): the direction of an image's classes, or zero if it has none."""

    @abstractmethod
    def graph_outputs(self, logits: Tensor, calibrated: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities of the `calibrated` logits, and the decisions of the raw ones."""

    @abstractmethod
    def graph_log_odds(self, logits: Tensor, index: int) -> Tensor:
        """(images,): `log_odds` of one class."""


class TorchSingleLabel(SingleLabel, TorchTask):
    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        targets = targets.expand(logits.shape[:-1])
        losses = cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="none")
        return losses.view_as(targets)

    def weighted_loss(
        self, logits: Tensor, targets: Tensor, weights: Tensor, most: float
    ) -> Tensor:
        return self.losses(logits, targets).clamp(max=most) @ weights[targets]

    def balanced_weights(self, sizes: Tensor) -> Tensor:
        return 1 / sizes.clamp(min=1) / sizes.count_nonzero()

    def prior_logits(self, present: Tensor, absent: Tensor) -> Tensor:
        return present.log()

    def share_logits(self, present: Tensor, images: int) -> Tensor:
        return (present + 1).log()

    def multi_hot(self, targets: Tensor) -> Tensor:
        return one_hot(targets, len(self.classes)).float()

    def target_directions(self, targets: Tensor, directions: Tensor) -> Tensor:
        return directions[targets]

    def graph_outputs(self, logits: Tensor, calibrated: Tensor) -> tuple[Tensor, Tensor]:
        return calibrated.softmax(1), logits.argmax(1)

    def graph_log_odds(self, logits: Tensor, index: int) -> Tensor:
        others = torch.cat([logits[:, :index], logits[:, index + 1 :]], dim=1)
        return logits[:, index] - others.logsumexp(1)


class TorchMultiLabel(MultiLabel, TorchTask):
    # Findings do not compete, so each one's text is measured against the text of no finding.
    reference_classes = ("normal case",)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return _finding_losses(logits, targets).sum(-1)

    def weighted_loss(
        self, logits: Tensor, targets: Tensor, weights: Tensor, most: float
    ) -> Tensor:
        present, absent = weights[:-1].view(2, -1)
        terms = _finding_losses(logits, targets).clamp(max=most)
        return (terms * torch.where(targets == 1, present, absent)).sum((-2, -1))

    def balanced_weights(self, sizes: Tensor) -> Tensor:
        return 1 / sizes.clamp(min=1) / 2

    def prior_logits(self, present: Tensor, absent: Tensor) -> Tensor:
        return ((present + 0.5) / (absent + 0.5)).log()

    def share_logits(self, present: Tensor, images: int) -> Tensor:
        """Zero for a finding without any image: the site may never have looked for it."""
        return self.prior_logits(present + 1, (images - present).clamp(min=0) + 1) * (present > 0)

    def multi_hot(self, targets: Tensor) -> Tensor:
        return (targets == 1).float()

    def target_directions(self, targets: Tensor, directions: Tensor) -> Tensor:
        return normalize(self.multi_hot(targets) @ directions)

    def graph_outputs(self, logits: Tensor, calibrated: Tensor) -> tuple[Tensor, Tensor]:
        return calibrated.sigmoid(), (logits > 0).long()

    def graph_log_odds(self, logits: Tensor, index: int) -> Tensor:
        return logits[:, index]


TORCH_TASKS: dict[str, type[TorchTask]] = {
    task.name: task for task in (TorchSingleLabel, TorchMultiLabel)
}


def _finding_losses(logits: Tensor, targets: Tensor) -> Tensor:
    present = (targets == 1).to(logits.dtype).expand_as(logits)
    losses = binary_cross_entropy_with_logits(logits, present, reduction="none")
    return losses * (targets != UNKNOWN)
