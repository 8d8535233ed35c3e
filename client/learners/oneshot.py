"""A site's part in `oneshot`: the features that it sums, and the classifier on them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedprompt.client.data.dataset import Sample
from fedprompt.client.learners.base import Classifier, Tensors
from fedprompt.client.learners.untrained import FixedLearner
from fedprompt.client.model.image_encoder import LayerFeatures, Need

# Noise goes into every number that is sent, so a private study projects its features to so few.
_PRIVATE_FEATURES = 256


class OneShotLearner(FixedLearner):
    def prepare(self) -> None:
        settings = self.settings
        self.features = LayerFeatures(
            self.encoder, "oneshot.layers", settings.layers, settings.views
        )
        self._projection: Tensor | None = None
        if self.study.is_private and self.features.width > _PRIVATE_FEATURES:
            shape = (self.features.width, _PRIVATE_FEATURES)
            self._projection = self.random_init("projection", 1, *shape)

    @property
    def need(self) -> Need:
        return self.features.need

    @property
    def summed_widths(self) -> tuple[int, ...]:
        if self.study.is_private:
            return (min(self.features.width, _PRIVATE_FEATURES),)
        return self.features.widths

    def raw_features(self, samples: Sequence[Sample], visual: Tensor | None) -> Tensor:
        features = self.features(samples)[None]
        if self._projection is None:
            return features
        return torch.nn.functional.normalize(features @ self._projection, dim=-1)

    def first_prompts(self) -> Tensors:
        shape = (len(self.study.classes), self.summed_width)
        weights = torch.zeros(shape, device=self.backbone.device.kind)
        return {"weights": weights, "bias": weights[:, 0]}

    def classifier(self, prompts: Tensors, classes: Sequence[str]) -> Classifier:
        """In float64: the logits are small differences of large products."""
        rows = self.task.class_indices(classes)
        weights, bias = (prompts[name][rows].double() for name in ("weights", "bias"))
        return lambda samples: (
            self.image_features(samples, None)[0].double() @ weights.T + bias
        ).float()
