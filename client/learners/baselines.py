"""The two baselines that train one kind of prompt: VPT and PromptFL."""

from collections.abc import Sequence

from torch import Tensor

from fedprompt.client.learners.base import Classifier, Learner, LocalState, Received, Tensors
from fedprompt.client.model.backbone import PROMPT_DEVIATION
from fedprompt.common.methods.promptfl import PromptFLSettings
from fedprompt.common.methods.vpt import VPTSettings


class VPTLearner(Learner):
    """Deep visual prompts against fixed anchors, by default the class names."""

    settings: VPTSettings

    def prepare(self) -> None:
        self.text = self._anchors(self.study.classes)

    def first_prompts(self) -> Tensors:
        settings = self.settings
        return {
            "visual": self.first_visual_prompts(1, settings.visual_depth, settings.visual_tokens)
        }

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


class PromptFLLearner(Learner):
    """Learned text tokens before every class name."""

    settings: PromptFLSettings
    prompt_mode = None

    def prepare(self) -> None:
        self.sentences = self.class_sentences(self.study.classes, self.settings.text_tokens)

    def first_prompts(self) -> Tensors:
        settings = self.settings
        text = self.first_text_prompts(1, settings.text_depth, settings.text_tokens, 0)
        if settings.text_start == "random":
            text = self.random_init("random text", PROMPT_DEVIATION, *text.shape)
        return {"text": text}

    def encode_prompts(self, prompts: Tensors) -> Tensors:
        text = prompts["text"][:, None]
        return {"text": self.prompted_class_vectors(self.study.classes, self.sentences, text)}

    def image_losses(
        self,
        encoded: Tensors,
        features: Tensor,
        labels: Tensor,
        state: LocalState,
        received: Received,
    ) -> Tensor:
        return self.loss(self.backbone.logits(features, encoded["text"])[0], labels, received)

    def classifier(self, prompts: Tensors, classes: Sequence[str]) -> Classifier:
        sentences = self.class_sentences(classes, self.settings.text_tokens)
        text = self.prompted_class_vectors(classes, sentences, prompts["text"][:, None])
        return lambda samples: self.backbone.logits(self.image_features(samples, None), text)[0]
