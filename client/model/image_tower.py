"""The frozen image model: a ViT with visual prompts, or any other as it is.

Prompts have the shape (groups, depth, tokens, width), or with a first axis more, a set for each
image. They have no position. In `full` and `read_only`, those of each layer replace the ones
before, and the deepest go on to the end. Features do not come back at unit length.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedprompt.client.model.blocks import Block, TensorFn, read_prompts, run_block
from fedprompt.client.model.stored_attention import CachedPatches

# What a token keeps in each layer for the backward pass, in multiples of the width.
KEPT_WIDTHS = 11
# Medical images are mostly framed around their subject. So a summary weighs the patches by a bell
# curve, whose deviation is this share of the side.
_BELL = 0.2


@dataclass(frozen=True)
class Rotary:
    angles: Tensor  # (patches, 2 * head width): the sines, then the cosines
    # Whether a head's first half is paired with its second, and not each number with the next.
    in_halves: bool


@dataclass(frozen=True)
class ViTParts:
    embed: TensorFn  # pixels to (images, lead + patches, width), positions added
    first_norm: TensorFn
    blocks: list[Block]
    head: TensorFn  # the last block's tokens to features: the lead alone, unless it pools patches
    lead: int = 1  # class, distillation and register tokens
    pools_patches: bool = False
    rotary: Rotary | None = None


@dataclass(frozen=True)
class FrozenPass:
    features: Tensor  # (images, features)
    context: Tensor  # (images, layers, 2, heads, patches, head width): the patches' keys and values


class Extractor:
    """An image model as a black box: it takes no prompts, and shows nothing of its layers."""

    width = layers = patches = 0
    # How many of `pool_layers` each layer but the last has.
    vectors_per_layer = 0

    def __init__(self, encode: TensorFn, blank_image: Tensor) -> None:
        self._encode = encode
        self.feature_width = self.features(blank_image).shape[1]

    @torch.no_grad()
    def features(self, pixels: Tensor) -> Tensor:
        """(images, features) of pixels (images, 3, side, side)."""
        return self._encode(pixels)

    def pool_layers(self, pixels: Tensor, depth: int) -> list[Tensor]:
        """Vectors (images, width) of each layer up to `depth`, where the pass stops.

        The last layer has one: the model's own features.
        """
        return [self.features(pixels)]


class ImageTower(Extractor):
    """A ViT that we run block by block, so that it takes prompts."""

    def __init__(self, parts: ViTParts, blank_image: Tensor) -> None:
        self.parts, self.layers = parts, len(parts.blocks)
        tokens = parts.embed(blank_image).float()
        self.patches, self.width = tokens.shape[1] - parts.lead, tokens.shape[2]
        self.token_size = float(tokens.square().mean().sqrt())
        self._pooled = parts.lead + self.patches * parts.pools_patches
        # Where the side stream of `read_only` starts.
        self._side = self._stand_in(tokens)
        self._rotate = self._rotate_patches if parts.rotary else None
        self.vectors_per_layer = 1 + (parts.lead > 0)
        self._bell = _bell_weights(self.patches).to(tokens.device)
        # Sees each layer's number and input (images, groups, tokens, width), but no side stream.
        self.watch: Callable[[int, Tensor], object] = lambda layer, stream: None
        # The only pass at loading, so a model that cannot run fails here.
        with torch.no_grad():
            vectors, last = self._pool_layers(blank_image, self.layers)
            self.feature_width = parts.head(last).shape[1]
        # `pooled` prompts get the layers' vectors at unit length. The blank image lends its own
        # lengths, and its last tokens, for the prompts to move.
        self._lengths = [float(vector.norm()) for vector in vectors]
        self._blank_last = self._stand_in(last.float())

    @property
    def pooled_layers(self) -> range:
        """The blocks that read `pooled` prompts. The lower third adds nothing to the scores."""
        return range(max(1, self.layers // 3), self.layers)

    def training_bytes(self, prompts: Tensor) -> int:
        """About what one image holds between the forward and the backward pass of `full`."""
        groups, _, tokens, _ = prompts.shape[-4:]
        tokens += self.parts.lead + self.patches
        return groups * tokens * self.width * self.layers * KEPT_WIDTHS * 4

    def spaced_layers(self, count: int) -> list[int]:
        """Evenly spaced over the upper half, or over all layers if that has too few."""
        first = min(self.layers // 2, self.layers - count)
        return [first + index * (self.layers - first) // count for index in range(count)]

    def features(self, pixels: Tensor) -> Tensor:
        return self._frozen(pixels, lambda layer, pairs: None)

    @torch.no_grad()
    def frozen_pass(self, pixels: Tensor, precision: torch.dtype = torch.half) -> FrozenPass:
        """The features of pixels (images, 3, side, side), and their context in `precision`."""
        shape = (len(pixels), self.layers, 2, self.parts.blocks[0].heads, self.patches)
        context = pixels.new_empty(*shape, self.width // shape[3], dtype=precision)
        features = self._frozen(pixels, lambda layer, pairs: context[:, layer].copy_(pairs))
        return FrozenPass(features, context)

    def unstored_pass(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The features, and each layer's part of the context as it was computed."""
        context: list[Tensor] = []
        return self._frozen(pixels, lambda layer, pairs: context.append(pairs)), context

    def pool_layers(self, pixels: Tensor, depth: int) -> list[Tensor]:
        """The class token, if any, and the patches' weighted mean, after the next layer's norm."""
        vectors, last = self._pool_layers(pixels, depth)
        return [*vectors, self.parts.head(last)] if depth >= self.layers else vectors

    def pooled(self, vectors: Tensor, prompts: Tensor) -> Tensor:
        """(groups, images, features), from all of `pool_layers`, joined and each of unit length.

        In each of `pooled_layers` the patches' mean attends to that layer's prompts, through the
        block's own attention. What it reads skips the later blocks, and moves the frozen features
        by as much as it would move a blank image's.
        """
        inner, features = vectors.tensor_split([len(self._lengths) * self.width], dim=1)
        inner, layers = inner.unflatten(1, (-1, self.width)), prompts.unbind(-3)
        tokens = self._blank_last
        for index, own in zip(self.pooled_layers, layers, strict=False):
            place = index * self.vectors_per_layer - 1  # Of the patches' mean before that block.
            mean = self._lengths[place] * inner[:, place]
            own = own if own.ndim == 4 else own[None]
            tokens = tokens + read_prompts(self.parts.blocks[index], mean, own)[:, :, None]
        moved = self.parts.head(tokens.flatten(0, 1)).unflatten(0, tokens.shape[:2])
        return features + _move(self.parts.head(self._blank_last), moved).transpose(0, 1)

    def full(self, pixels: Tensor, prompts: Tensor) -> Tensor:
        """(groups, images, features), with everything attending to everything."""
        return self._run(self.parts.embed(pixels), prompts, ())

    def read_only(
        self, context: Sequence[Tensor] | Tensor, prompts: Tensor, features: Tensor | None = None
    ) -> Tensor:
        """(groups, images, features), from a side stream that reads the frozen pass.

        Frozen patches cannot change. So a model that pools them needs its frozen `features`, and
        gets them back moved by as much as the prompts move those of the side stream.
        """
        frozen = list(zip(*(entry.flatten(0, 1).unbind() for entry in context), strict=True))
        return self.side_stream(frozen, prompts, features)

    def side_stream(
        self, frozen: Sequence[CachedPatches], prompts: Tensor, features: Tensor | None
    ) -> Tensor:
        """`read_only`, given for each layer the images' keys, and then their values."""
        prompted = self._run(self._side, prompts, frozen)
        if not self.parts.pools_patches:
            return prompted
        assert features is not None
        plain = self._run(self._side, self._side.new_zeros(1, 1, 0, self.width), frozen)
        return torch.addcmul(features, features.norm(dim=-1, keepdim=True), _move(plain, prompted))

    def _stand_in(self, tokens: Tensor) -> Tensor:
        """The tokens that the head reads, with one patch in place of all that it pools."""
        lead, patches = tokens.tensor_split([self.parts.lead], dim=1)
        return torch.cat([lead, *[patches.mean(1, True)] * self.parts.pools_patches], dim=1)

    def _pool_layers(self, pixels: Tensor, depth: int) -> tuple[list[Tensor], Tensor]:
        """The vectors of all layers but the last, and the tokens after layer `depth`."""
        parts = self.parts
        found: list[Tensor] = []
        stream = parts.first_norm(parts.embed(pixels))[:, None]
        for index, block in enumerate(parts.blocks[:depth]):
            self.watch(index, stream)
            is_last = index == self.layers - 1
            kept = self._pooled if is_last else stream.shape[2]
            stream, _ = run_block(block, stream, kept, rotate=self._rotate)
            if not is_last:
                tokens = parts.blocks[index + 1].norm(stream[:, 0]).float()
                mean = (tokens[:, parts.lead :] * self._bell).sum(1)
                found += [tokens[:, 0], mean][-self.vectors_per_layer :]
        return found, stream[:, 0]

    def _frozen(self, pixels: Tensor, keep: Callable[[int, Tensor], object]) -> Tensor:
        stream = self.parts.first_norm(self.parts.embed(pixels))[:, None]
        for index, block in enumerate(self.parts.blocks):
            self.watch(index, stream)
            kept = self._pooled if index == self.layers - 1 else stream.shape[2]
            stream, keys_values = run_block(block, stream, kept, rotate=self._rotate)
            keep(index, keys_values[:, 0, self.parts.lead :].permute(0, 2, 3, 1, 4))
        return self.parts.head(stream[:, 0])

    def _run(self, tokens: Tensor, prompts: Tensor, frozen: Sequence[CachedPatches]) -> Tensor:
        layers = (prompts if prompts.ndim == 5 else prompts[None]).unbind(2)
        pooled, rotate = min(self._pooled, tokens.shape[1]), None if frozen else self._rotate
        # The groups part ways only in the first layer's attention.
        stream = self.parts.first_norm(tokens)[:, None]
        for index, block in enumerate(self.parts.blocks):
            if not frozen:
                self.watch(index, stream)
            is_last = index == self.layers - 1
            fresh = layers[index] if index < len(layers) else None
            if fresh is not None and index == 0:
                fresh = self.parts.first_norm(fresh)
            # A prompt whose output nothing reads only lends its keys and values, which are the
            # same for every image. Just the deepest prompts need to join the stream.
            joins = index == len(layers) - 1 and not is_last
            kept, stored = pooled if is_last else stream.shape[2], frozen[2 * index : 2 * index + 2]
            stream, _ = run_block(block, stream, kept, fresh, joins, stored, rotate)
        features: Tensor = self.parts.head(stream.flatten(0, 1)).unflatten(0, stream.shape[:2])
        return features.transpose(0, 1)

    def _rotate_patches(self, tokens: Tensor) -> Tensor:
        """Of (images, groups, tokens, heads, head width), only patches have a position."""
        rotary, first = self.parts.rotary, self.parts.lead
        if rotary is None or tokens.shape[2] <= first:
            return tokens
        from timm.layers import apply_rot_embed_cat

        lead, patches, prompts = tokens.tensor_split([first, first + self.patches], dim=2)
        turned = apply_rot_embed_cat(patches, rotary.angles[:, None], half=rotary.in_halves)
        return torch.cat([lead, turned.to(tokens.dtype), prompts], dim=2)


def _move(plain: Tensor, prompted: Tensor) -> Tensor:
    """How far prompts have moved the features, both taken at unit length."""
    return normalize(prompted.float(), dim=-1) - normalize(plain.float(), dim=-1)


def _bell_weights(patches: int) -> Tensor:
    """(patches, 1), adding up to 1. Patches that form no square all weigh the same."""
    side = math.isqrt(patches)
    places = (torch.arange(side) + 0.5) / side - 0.5
    bell = torch.exp(-((places / _BELL) ** 2) / 2)
    weights = bell.outer(bell).flatten() if side**2 == patches else torch.ones(patches)
    return (weights / weights.sum())[:, None]
