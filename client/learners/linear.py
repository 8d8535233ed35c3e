"""The learners whose model ends in a weight vector and a bias for each class."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedprompt.client.data.dataset import Sample
from fedprompt.client.learners.base import Classifier, Learner, LocalState, Received, Tensors
from fedprompt.client.model.image_encoder import LayerFeatures, Need
from fedprompt.common.errors import InputError
from fedprompt.common.queries.training import Report

# Noise goes into every number that is sent, so a private study projects its features to so few.
_PRIVATE_FEATURES = 256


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
        slices = self.micro_batches(samples, None if torch.is_grad_enabled() else visual)
        parts = [self.encoder.with_patch_means(samples[p], visual, mode, count) for p in slices]
        return torch.cat(parts, dim=1)

    def pad_text(self, text: Tensor) -> Tensor:
        """(classes, `summed_width`): zeros stand for the patch means."""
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


class FixedLearner(LinearLearner):
    """A linear classifier on the frozen features, which a site only scores."""

    prompt_mode = None

    def prepare(self) -> None:
        self.text = self.first_weights(self.zero_shot_text)

    def first_prompts(self) -> Tensors:
        return {"weights": self.text, "bias": torch.zeros_like(self.text[:, 0])}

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
    """The features of `probe`, whose classifier a simulation fits on pooled images."""

    features: LayerFeatures | None = None

    def prepare(self) -> None:
        self.patch_layers = min(self.settings.patch_layers, self.backbone.extractor.layers)
        super().prepare()
        if layers := self.settings.layers:
            if self.patch_layers or self.study.partition.novel_classes:
                raise InputError(
                    "probe.layers cannot be combined with probe.patch_layers or "
                    "partition.novel_classes."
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


class OneShotLearner(FixedLearner):
    """The features that a site sums in `oneshot`, and the classifier on them."""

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

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Not from `first_prompts`, whose pass through the text tower `predict` has no use for."""
        classes = len(self.study.classes)
        return {"weights": (classes, self.summed_width), "bias": (classes,)}

    def first_prompts(self) -> Tensors:
        """The zero-shot classifier, if the features end in the model's own. Otherwise zeros."""
        backbone, widths = self.backbone, self.features.widths
        weights = torch.zeros(self.shapes["weights"], device=backbone.device.kind)
        has_own = self.features.layers[-1] >= backbone.extractor.layers
        if has_own and backbone.has_text and not self.study.is_private:
            scale = backbone.logit_scale * len(widths) ** 0.5
            weights[:, -widths[-1] :] = scale * self.zero_shot_text(self.study.classes)
        return {"weights": weights, "bias": torch.zeros_like(weights[:, 0])}

    def classifier(self, prompts: Tensors, classes: Sequence[str]) -> Classifier:
        """In float64: the logits are small differences of large products."""
        rows = self.task.class_indices(classes)
        weights, bias = (prompts[name][rows].double() for name in ("weights", "bias"))
        return lambda samples: (
            self.image_features(samples, None)[0].double() @ weights.T + bias
        ).float()
