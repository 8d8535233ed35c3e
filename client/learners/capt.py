"""CAPT: a general token that also makes the visual prompt, and tokens of each class's own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedprompt.client.learners.base import (
    Batch,
    Classifier,
    Learner,
    LocalState,
    Received,
    Tensors,
)
from fedprompt.client.model.backbone import PROMPT_DEVIATION
from fedprompt.client.model.text_tower import Sentences
from fedprompt.common.methods.capt import CAPTSettings


class CAPTLearner(Learner):
    settings: CAPTSettings

    def prepare(self) -> None:
        general = self.settings.general_tokens
        self.tokens = general + self.settings.class_tokens
        self.sentences = self.class_sentences(self.study.classes, self.tokens, cut=True)
        self.general_sentences = self.class_sentences(self.study.classes, general, cut=True)
        words = self.backbone.lead_prompts(self.study.wording, self.tokens)
        self.first_general, self.first_class = words.tensor_split([general])

    def first_prompts(self) -> Tensors:
        """The mapper is scaled so that its first visual prompts are as large as other methods'."""
        text, image, rank = self.backbone.text, self.backbone.image, self.settings.mapper_rank
        depth = self.visual_layers(self.settings.visual_depth)
        length = round(float(self.first_general.norm(dim=-1).mean()), 3)
        prompts = {"general": self.first_general}
        if self.settings.class_tokens:
            prompts["class_tokens"] = self.first_class.repeat(len(self.study.classes), 1, 1)
        if rank == "dense":
            deviation = PROMPT_DEVIATION / length
            prompts["mapper"] = self.random_init(
                "mapper", deviation, depth, text.width, image.width
            )
        else:
            prompts["mapper_down"] = self.random_init("down", rank**-0.5 / length, text.width, rank)
            prompts["mapper"] = self.random_init(
                "mapper", PROMPT_DEVIATION, depth, rank, image.width
            )
        return prompts

    def encode_prompts(self, prompts: Tensors) -> Tensors:
        general, classes = prompts["general"][None, None, None], self.study.classes
        return {
            "visual": self._visual(prompts),
            "general_text": self.prompted_class_vectors(classes, self.general_sentences, general)[
                0
            ],
            "text": self._full_text(prompts, classes, self.sentences, prompts.get("class_tokens")),
        }

    def image_losses(
        self,
        encoded: Tensors,
        features: Tensor,
        labels: Tensor,
        state: LocalState,
        received: Received,
    ) -> Tensor:
        """The site's own counts take the place of the federation's, as far as they weigh."""
        shared = self.backbone.device.put(torch.tensor(received.vectors["prior"])).log()
        general = self.backbone.logits(features[0], encoded["general_text"])
        adjusted = self.backbone.logits(features[0], encoded["text"])
        adjusted = adjusted + max(0, 1 - self.study.prior_weight) * shared
        return self.loss(general, labels, received) + self.loss(adjusted, labels, received)

    def rows_to_train(self, batch: Batch) -> Tensors:
        if not self.settings.class_tokens:
            return {}
        classes = torch.arange(len(self.study.classes), device=batch.labels.device)
        return {"class_tokens": (classes[:, None] == batch.labels).any(1)}

    def classifier(self, prompts: Tensors, classes: Sequence[str]) -> Classifier:
        """A class that the study never saw keeps the words that class tokens start from."""
        trained = dict(zip(self.study.classes, prompts.get("class_tokens", ()), strict=False))
        class_tokens = torch.stack([trained.get(name, self.first_class) for name in classes])
        sentences = self.class_sentences(classes, self.tokens, cut=True)
        text = self._full_text(prompts, classes, sentences, class_tokens)
        visual = self._visual(prompts)
        return lambda samples: self.backbone.logits(self.image_features(samples, visual)[0], text)

    def _visual(self, prompts: Tensors) -> Tensor:
        general = prompts["general"]
        reduced = general @ prompts["mapper_down"] if "mapper_down" in prompts else general
        return (reduced @ prompts["mapper"])[None]  # (1, depth, tokens, width)

    def _full_text(
        self, prompts: Tensors, classes: Sequence[str], sentences: Sentences, own: Tensor | None
    ) -> Tensor:
        tokens = prompts["general"].expand(len(sentences.ids), -1, -1)
        if own is not None:
            tokens = torch.cat([tokens, own], dim=1)
        return self.prompted_class_vectors(classes, sentences, tokens[None, :, None])[0]
