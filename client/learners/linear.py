"""What the learners share whose model ends in a weight vector and a bias for each class."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedprompt.client.data.dataset import Sample
from fedprompt.client.learners.base import Classifier, Learner, Tensors


class LinearLearner(Learner):
    """An image's features may be followed by some layers' patch means, which no text matches."""

    patch_layers = 0

    @property
    def summed_widths(self) -> tuple[int, ...]:
        return super().summed_widths + self.patch_layers * (self.backbone.extractor.width,)

    def raw_features(self, samples: Sequence[Sample], visual: Tensor | None) -> Tensor:
        if not self.patch_layers:
            return super().raw_features(samples, visual)
        mode, count = self.study.backbone.prompt_mode, self.patch_layers
        pieces = self.micro_batches(len(samples), None if torch.is_grad_enabled() else visual)
        parts = [self.encoder.with_patch_means(samples[p], visual, mode, count) for p in pieces]
        return torch.cat(parts, dim=1)

    def pad_text(self, text: Tensor) -> Tensor:
        return pad(text, (0, self.patch_layers * self.backbone.extractor.width))

    def first_weights(self, text: Callable[[Sequence[str]], Tensor]) -> Tensor:
        """From the classes' text, and zero on a backbone without a text tower."""
        if self.backbone.has_text:
            return self.pad_text(text(self.study.classes))
        shape = (len(self.study.classes), self.backbone.feature_width)
        return self.pad_text(torch.zeros(shape, device=self.backbone.device.kind))

    def logits(self, features: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
        return self.backbone.logits(features, weights) + self.backbone.logit_scale * bias

    def linear_classifier(
        self,
        weights: Tensor,
        prompts: Tensors,
        classes: Sequence[str],
        text: Callable[[Sequence[str]], Tensor],
    ) -> Classifier:
        """A class that the study never saw has its row of `text` as weights, and no bias."""
        trained = zip(weights, prompts["bias"], strict=True)
        known = dict(zip(self.study.classes, trained, strict=True))
        if not known.keys() >= {*classes}:
            rows = zip(classes, self.pad_text(text(classes)), strict=True)
            known = {name: (row, row.new_zeros(())) for name, row in rows} | known
        chosen, bias = map(torch.stack, zip(*(known[name] for name in classes), strict=True))
        visual = prompts.get("visual")
        return lambda samples: self.logits(self.image_features(samples, visual)[0], chosen, bias)
