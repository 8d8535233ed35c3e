"""What the learners share whose model ends in a weight vector and a bias for each class."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedprompt.client.data.dataset import Sample
from fedprompt.client.learners.base import Classifier, Learner, Tensors


class LinearLearner(Learner):
    """An image's features may be followed by some layers' patch means, which no text matches."""

    patch_layers = 0

    def image_features(self, samples: Sequence[Sample], visual: Tensor | None) -> Tensor:
        if not self.patch_layers:
            return super().image_features(samples, visual)
        mode, count = self.study.backbone.prompt_mode, self.patch_layers
        pieces = self.pieces(len(samples), None if torch.is_grad_enabled() else visual)
        parts = [self.encoder.with_patch_means(samples[p], visual, mode, count) for p in pieces]
        return torch.cat(parts, dim=1)

    def widened(self, text: Tensor) -> Tensor:
        return pad(text, (0, self.patch_layers * self.backbone.image.width))

    def logits(self, features: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
        return self.backbone.logits(features, weights) + self.backbone.logit_scale * bias

    def linear_classifier(
        self, weights: Tensor, prompts: Tensors, classes: Sequence[str], text: Tensor
    ) -> Classifier:
        """A class that the study never saw has its row of `text` as weights, and no bias."""
        trained = zip(weights, prompts["bias"], strict=True)
        known = dict(zip(self.study.classes, trained, strict=True))
        unseen = zip(classes, self.widened(text), strict=True)
        rows = [known.get(name, (row, row.new_zeros(()))) for name, row in unseen]
        chosen, bias = map(torch.stack, zip(*rows, strict=True))
        visual = prompts.get("visual")
        return lambda samples: self.logits(self.image_features(samples, visual)[0], chosen, bias)
