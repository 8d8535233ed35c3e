"""A simulated site's part in the references that train no prompts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedprompt.client.data.dataset import Sample
from fedprompt.client.learners.base import Classifier, LocalState, Received, Tensors
from fedprompt.client.learners.linear import LinearLearner
from fedprompt.client.model.image_encoder import LayerFeatures, Need
from fedprompt.common.errors import InputError
from fedprompt.common.wire.messages import Report


class FixedLearner(LinearLearner):
    """A linear classifier on the frozen features, which a site only scores."""

    prompt_mode = None

    def prepare(self) -> None:
        self.text = self.first_weights(self.zero_shot_text)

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
        return self.linear_classifier(prompts["weights"], prompts, classes, self.zero_shot_text)


class ProbeLearner(FixedLearner):
    features: LayerFeatures | None = None

    def prepare(self) -> None:
        self.patch_layers = min(self.settings.patch_layers, self.backbone.extractor.layers)
        super().prepare()
        if layers := self.settings.layers:
            if self.patch_layers or self.study.partition.novel_classes:
                raise InputError(
                    "probe.layers goes with neither probe.patch_layers nor partition.novel_classes."
                )
            self.features = LayerFeatures(self.encoder, "probe.layers", layers, 1)
            self.text = self.text.new_zeros(len(self.text), self.features.width)

    @property
    def need(self) -> Need:
        return self.features.need if self.features else None

    def raw_features(self, samples: Sequence[Sample], visual: Tensor | None) -> Tensor:
        if self.features:
            return self.features(samples)[None]
        return super().raw_features(samples, visual)
