"""An `ImageEncoder` for ONNX and for heat maps: it takes a tensor of pixels, and caches nothing.

It rounds through fp16 where the real one does, since a model was fitted on those numbers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from fedprompt.client.data.dataset import Sample
from fedprompt.client.model.backbone import Backbone, l2_normalize
from fedprompt.client.model.blocks import TensorFn
from fedprompt.client.model.image_encoder import ImageEncoder, LayerPooling
from fedprompt.client.model.prefetch import DIHEDRAL, DIHEDRAL_VIEWS
from fedprompt.common.settings.study import PromptMode

# Whether rows and columns are swapped, and which axes are then reversed.
_MOVES = {
    Image.Transpose.ROTATE_180: (False, (2, 3)),
    Image.Transpose.FLIP_LEFT_RIGHT: (False, (3,)),
    Image.Transpose.FLIP_TOP_BOTTOM: (False, (2,)),
    Image.Transpose.ROTATE_90: (True, (2,)),
    Image.Transpose.ROTATE_270: (True, (3,)),
    Image.Transpose.TRANSPOSE: (True, ()),
    Image.Transpose.TRANSVERSE: (True, (2, 3)),
}


@dataclass(frozen=True, eq=False)
class Pixels:
    """A whole batch as the source of one sample, so that the graph's batch size stays open."""

    values: Tensor  # (images, 3, side, side)

    def open(self, name: str) -> Image.Image:
        raise TypeError("it opens images itself, and not through its encoder")


class PixelEncoder(ImageEncoder):
    def __init__(self, backbone: Backbone, preprocessing: TensorFn) -> None:
        super().__init__(backbone)
        self._preprocessing = preprocessing

    def features(self, samples: Sequence[Sample]) -> Tensor:
        return _rounded(l2_normalize(self.backbone.extractor.features(self._preprocess(samples))))

    def prompted(self, samples: Sequence[Sample], prompts: Tensor, mode: PromptMode) -> Tensor:
        if mode == "pooled":
            return super().prompted(samples, prompts, mode)
        if mode == "read-only":
            return self._read_only(*self._unstored(samples), prompts)
        tokens = self.backbone.visual_unit * prompts
        return l2_normalize(self.backbone.image.full(self._preprocess(samples), tokens))

    def with_patch_means(
        self, samples: Sequence[Sample], prompts: Tensor | None, mode: PromptMode, count: int
    ) -> Tensor:
        frozen, context = self._unstored(samples)
        if prompts is None:
            features = frozen[None]
        elif mode == "read-only":
            features = self._read_only(frozen, context, prompts)
        else:
            features = self.prompted(samples, prompts, mode)
        values = (context[2 * layer + 1] for layer in self.backbone.image.spaced_layers(count))
        means = [l2_normalize(_rounded(each.mean(2).flatten(1)))[None] for each in values]
        return torch.cat([features, *means], dim=-1)

    def pool_layers(self, samples: Sequence[Sample], wanted: LayerPooling) -> Tensor:
        pixels = self._preprocess(wanted.with_views(samples))
        found = self.backbone.extractor.pool_layers(pixels, wanted.depth)
        joined = _rounded(torch.cat([l2_normalize(each) for each in found], dim=1))
        by_view: Tensor = joined.unflatten(0, (len(samples), wanted.views, -1))
        return by_view.mean(1).flatten(0, 1)

    def _unstored(self, samples: Sequence[Sample]) -> tuple[Tensor, list[Tensor]]:
        """The frozen features, and for each layer the keys and then the values."""
        features, context = self.backbone.image.unstored_pass(self._preprocess(samples))
        halves = [_rounded(pairs[:, half]) for pairs in context for half in (0, 1)]
        return _rounded(l2_normalize(features)), halves

    def _read_only(self, features: Tensor, context: list[Tensor], prompts: Tensor) -> Tensor:
        tokens = self.backbone.visual_unit * prompts
        return l2_normalize(self.backbone.image.side_stream(context, tokens, features))

    def _preprocess(self, samples: Sequence[Sample]) -> Tensor:
        return self._preprocessing(torch.cat([_viewed(sample) for sample in samples]))


def _viewed(sample: Sample) -> Tensor:
    if not isinstance(sample.source, Pixels) or (sample.view and sample.augmentation != DIHEDRAL):
        raise TypeError("it needs other images than those given, and their turns")
    if not sample.view:
        return sample.source.values
    is_swapped, axes = _MOVES[DIHEDRAL_VIEWS[sample.view - 1]]
    pixels = sample.source.values.mT if is_swapped else sample.source.values
    return pixels.flip(axes) if axes else pixels


def turn_back(values: Tensor, view: int) -> Tensor:
    """Undoes a view, for (images, channels, side, side)."""
    is_swapped, axes = _MOVES[DIHEDRAL_VIEWS[view - 1]] if view else (False, ())
    return values.flip(axes).mT if is_swapped else values.flip(axes)


def _rounded(values: Tensor) -> Tensor:
    return values.half().float()
