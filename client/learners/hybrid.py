"""Our own recipe: deep visual prompts, and a learned offset on each class's anchor."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedprompt.client.learners.base import Classifier, LocalState, Received, Tensors
from fedprompt.client.learners.linear import LinearLearner
from fedprompt.common.methods.hybrid import HybridSettings
from fedprompt.common.queries.training import Report
from fedprompt.common.settings.study import PromptMode

# The centre is the mean of about so many of the latest features, which the prompts keep moving.
_CENTRE_IMAGES = 64


class HybridLearner(LinearLearner):
    settings: HybridSettings
    observes = True

    @property
    def prompt_mode(self) -> PromptMode | None:
        return super().prompt_mode if self.tokens else None

    def prepare(self) -> None:
        self.patch_layers = min(self.settings.patch_layers, self.backbone.extractor.layers)
        self.tokens = self.settings.visual_tokens if self.backbone.takes_prompts else 0
        self.feature_norm = (1 + self.patch_layers) ** 0.5
        self.anchors = self.class_vectors(
            self.study.classes,
            lambda: self.settings.anchor_weight * self.first_weights(self.codebook_text),
        )
        self._reset_centre()

    def notes(self) -> list[str]:
        if self.backbone.takes_prompts:
            return []
        return ["The backbone takes no prompts, so only each class's weights are trained."]

    def begin(self, kept: LocalState | None, received: Received) -> LocalState:
        self._reset_centre()
        return super().begin(kept, received)

    def _reset_centre(self) -> None:
        self._centre = torch.zeros_like(self.anchors[0])
        self._last_offsets: Tensor | None = None
        self._seen = 0

    def first_prompts(self) -> Tensors:
        settings, zeros = self.settings, torch.zeros_like
        prompts = {"offsets": zeros(self.anchors), "bias": zeros(self.anchors[:, 0])}
        if tokens := self.tokens:
            prompts["visual"] = self.first_visual_prompts(1, settings.visual_depth, tokens)
        return prompts

    def learning_rate_factor(self, name: str) -> float:
        """Only stopping early keeps the offsets from overfitting, so a longer study moves slower.

        One of Adam's steps moves a logit by about the rate times the scale times the sum of a
        feature's absolute values.
        """
        if name == "visual":
            return super().learning_rate_factor(name)
        study, width = self.study, self.backbone.extractor.width
        passes = max(1, study.rounds * study.site_fraction) * study.training.epochs
        own = self.anchors.shape[1] - self.patch_layers * width
        reach = self.backbone.logit_scale * (own**0.5 + self.patch_layers * width**0.5)
        return float(self.settings.offset_rate / (passes * reach * study.training.learning_rate))

    def observe(self, state: LocalState, features: Tensor, labels: Tensor) -> None:
        """One data set's features share a large mean, on which the offsets' steps would swing.

        So they are trained as if on centred features, and the bias makes up the difference. The
        model stays one of plain features, and the centre stays at the site.
        """
        is_untrained = self._last_offsets is None and not state.prompts["offsets"].any()
        self._compensate_bias(state.prompts)
        self._seen = min(self._seen, _CENTRE_IMAGES) + len(labels)
        self._centre = self._centre.lerp(features[0].mean(0), len(labels) / self._seen)
        # Centred offsets could not undo the text's bias towards some class.
        if is_untrained and not self.measured:
            state.prompts["bias"].detach().sub_(self.anchors @ self._centre)

    def image_losses(
        self,
        encoded: Tensors,
        features: Tensor,
        labels: Tensor,
        state: LocalState,
        received: Received,
    ) -> Tensor:
        offsets = encoded["offsets"]
        bias = encoded["bias"] - (offsets - offsets.detach()) @ self._centre
        logits = self.logits(features[0], self.anchors + offsets, bias)
        return self.loss(logits, labels, received)

    def finish(self, state: LocalState, received: Received) -> tuple[Tensors, Report]:
        self._compensate_bias(state.prompts)
        return super().finish(state, received)

    def classifier(self, prompts: Tensors, classes: Sequence[str]) -> Classifier:
        weights = self.anchors + prompts["offsets"]
        return self.linear_classifier(weights, prompts, classes, self.codebook_text)

    def log_prior(self, received: Received) -> Tensor:
        if not self.study.is_private:
            return super().log_prior(received)
        present = torch.tensor(received.vectors["counts"])
        # A finding that is not known counts as absent, since that count is not released.
        absent = (received.train_images - present).clamp(min=0)
        # One is added, since the noise may have hidden a class that the site has.
        logits = self.task.prior_logits(present + 1, absent + 1)
        return self.backbone.device.put(self.study.prior_weight * logits)

    @torch.no_grad()
    def _compensate_bias(self, prompts: Tensors) -> None:
        """Takes out of the bias what the offsets' latest step has added to the centre's logits."""
        if self._last_offsets is not None:
            prompts["bias"].sub_((prompts["offsets"] - self._last_offsets) @ self._centre)
        self._last_offsets = prompts["offsets"].detach().clone()


class LocalLearner(HybridLearner):
    """`hybrid` at a site that takes nothing from the others."""

    def begin(self, kept: LocalState | None, received: Received) -> LocalState:
        own = replace(received, prompts=self.personal_prompts(kept, received))
        return super().begin(None, own)

    def personal_prompts(self, kept: LocalState | None, received: Received) -> Tensors:
        return kept.prompts if kept else self.first_prompts()
