"""VPT, a baseline: deep visual prompts against fixed anchors, by default the class names."""

from collections.abc import Sequence

from torch import Tensor

from fedprompt.client.learners.base import Classifier, Learner, LocalState, Received, Tensors
from fedprompt.common.methods.vpt import VPTSettings


class VPTLearner(Learner):
    settings: VPTSettings

    def prepare(self) -> None:
        self.text = self._anchors(self.study.classes)

    def first_prompts(self) -> Tensors:
        settings = self.settings
        return {
            "visual": self.first_visual_prompts(1, settings.visual_depth, settings.visual_tokens)
        }

    def encode_prompts(self, prompts: Tensors) -> Tensors:
        return prompts

    def image_losses(
        self,
        encoded: Tensors,
        features: Tensor,
        labels: Tensor,
        state: LocalState,
        received: Received,
    ) -> Tensor:
        return self.loss(self.backbone.logits(features[0], self.text), labels, received)

    def classifier(self, prompts: Tensors, classes: Sequence[str]) -> Classifier:
        text, visual = self._anchors(classes), prompts["visual"]
        return lambda samples: self.backbone.logits(self.image_features(samples, visual)[0], text)

    def _anchors(self, classes: Sequence[str]) -> Tensor:
        return self.class_vectors(classes, lambda: self.zero_shot_text(classes))
