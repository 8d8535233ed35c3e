"""PromptFL: learned text tokens before every class name."""

from collections.abc import Sequence

from torch import Tensor

from fedprompt.client.learners.base import (
    Classifier,
    Learner,
    LocalState,
    Received,
    Tensors,
)
from fedprompt.client.model.backbone import PROMPT_DEVIATION
from fedprompt.common.methods.promptfl import PromptFLSettings


class PromptFLLearner(Learner):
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
