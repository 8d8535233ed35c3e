"""A simulated site's part in the references: `local`, `zeroshot` and `probe`."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedprompt.client.learners.base import Classifier, LocalState, Received, Tensors
from fedprompt.client.learners.hybrid import HybridLearner
from fedprompt.client.learners.linear import LinearLearner
from fedprompt.common.wire.messages import Report


class LocalLearner(HybridLearner):
    """`hybrid` at a site that takes nothing from the others."""

    def begin(self, kept: LocalState | None, received: Received) -> LocalState:
        own = replace(received, prompts=self.personal_prompts(kept, received))
        return super().begin(None, own)

    def personal_prompts(self, kept: LocalState | None, received: Received) -> Tensors:
        return kept.prompts if kept else self.first_prompts()


class FixedLearner(LinearLearner):
    """A linear classifier on the frozen features, which a site only scores."""

    prompt_mode = None
    trains = False

    def prepare(self) -> None:
        if self.study.method == "probe":
            self.patch_layers = min(self.study.probe.patch_layers, self.backbone.image.layers)
        self.text = self.widened(self.zero_shot_text(self.study.classes))

    def first_prompts(self) -> Tensors:
        return {"weights": self.text, "bias": torch.zeros_like(self.text[:, 0])}

    def encode_prompts(self, prompts: Tensors) -> Tensors:
        raise TypeError("a fixed model is not trained")

    def image_losses(
        self,
        encoded: Tensors,
        features: Tensor,
        labels: Tensor,
        state: LocalState,
        received: Received,
    ) -> Tensor:
        raise TypeError("a fixed model is not trained")

    def finish(self, state: LocalState, received: Received) -> tuple[Tensors, Report]:
        return {}, Report()

    def personal_prompts(self, kept: LocalState | None, received: Received) -> Tensors:
        return received.prompts

    def classifier(self, prompts: Tensors, classes: Sequence[str]) -> Classifier:
        text = self.zero_shot_text(classes)
        return self.linear_classifier(prompts["weights"], prompts, classes, text)
