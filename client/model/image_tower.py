"""The frozen ViT with visual prompts.

Prompts have the shape (groups, depth, tokens, width), or with a first axis more, a set for each
image. Those of each layer replace the ones before, and the deepest go on to the end. Features
come back at the model's own length.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from fedprompt.client.model.blocks import Block, attention
from fedprompt.client.model.stored_attention import attend
from fedprompt.client.model.vit_parts import ViTParts

# What a token keeps in each layer for the backward pass, in multiples of the width.
_KEPT_WIDTHS = 11


@dataclass(frozen=True)
class FrozenPass:
    features: Tensor  # (images, features)
    context: Tensor  # (images, layers, 2, heads, patches, head width): the patches' keys and values


class ImageTower:
    def __init__(self, parts: ViTParts, any_image: Tensor) -> None:
        self.parts = parts
        self.width = parts.width
        self.layers = len(parts.blocks)
        tokens = parts.embed(any_image)
        self._class_token, self.patches = tokens[:, :1].clone(), tokens.shape[1] - 1

    def training_bytes(self, prompts: Tensor) -> int:
        """About what one image holds between the forward and the backward pass of `full`."""
        groups, _, tokens, _ = prompts.shape[-4:]
        return groups * (1 + self.patches + tokens) * self.width * self.layers * _KEPT_WIDTHS * 4

    def pooled_layers(self, count: int) -> list[int]:
        """Evenly spaced over the upper half, or over all layers if that has too few."""
        first = min(self.layers // 2, self.layers - count)
        return [first + index * (self.layers - first) // count for index in range(count)]

    @torch.no_grad()
    def frozen_pass(self, pixels: Tensor, precision: torch.dtype = torch.half) -> FrozenPass:
        """`precision` is that of the context."""
        stream = self.parts.first_norm(self.parts.embed(pixels))[:, None]
        shape = (len(pixels), self.layers, 2, self.parts.blocks[0].heads, self.patches)
        context = pixels.new_empty(*shape, self.width // shape[3], dtype=precision)
        for index, block in enumerate(self.parts.blocks):
            kept = 1 if index == self.layers - 1 else stream.shape[2]
            stream, keys_values = _layer(block, stream, kept)
            context[:, index] = keys_values[:, 0, 1:].permute(0, 2, 3, 1, 4)
        return FrozenPass(self.parts.head(stream[:, 0, 0]), context)

    def full(self, pixels: Tensor, prompts: Tensor) -> Tensor:
        """(groups, images, features), with everything attending to everything."""
        return self._run(self.parts.embed(pixels), prompts, ())

    def read_only(self, context: Sequence[Tensor] | Tensor, prompts: Tensor) -> Tensor:
        """(groups, images, features), from a class token and prompts that read the frozen pass."""
        # For each layer the images' keys, and then their values.
        frozen = list(zip(*(entry.flatten(0, 1).unbind() for entry in context), strict=True))
        return self._run(self._class_token, prompts, frozen)

    def _run(self, tokens: Tensor, prompts: Tensor, frozen: Sequence[Sequence[Tensor]]) -> Tensor:
        layers = (prompts if prompts.ndim == 5 else prompts[None]).unbind(2)
        # The groups part ways only in the first layer's attention.
        stream = self.parts.first_norm(tokens)[:, None]
        for index, block in enumerate(self.parts.blocks):
            is_last = index == self.layers - 1
            fresh = layers[index] if index < len(layers) else None
            if fresh is not None and index == 0:
                fresh = self.parts.first_norm(fresh)
            # A prompt whose output nothing reads only lends its keys and values, which are the
            # same for every image. Just the deepest prompts need to join the stream.
            joins = index == len(layers) - 1 and not is_last
            kept = 1 if is_last else stream.shape[2]
            stream, _ = _layer(block, stream, kept, fresh, joins, frozen[2 * index : 2 * index + 2])
        return self.parts.head(stream[:, :, 0]).transpose(0, 1)


def _layer(
    block: Block,
    stream: Tensor,
    kept: int,
    prompts: Tensor | None = None,
    joins: bool = False,
    frozen: Sequence[Sequence[Tensor]] = (),
) -> tuple[Tensor, Tensor]:
    """Runs the first `kept` tokens of `stream` (images, groups, tokens, width) through a block.

    `frozen` has the patches' keys and their values. Also returns the stream's own keys and values,
    as (images, groups, tokens, 2, heads, head width).
    """
    normed = block.norm(stream)
    if kept < stream.shape[2]:
        stream = stream[:, :, :kept]
    queries, pairs = block.queries(normed[:, :, :kept]), [block.pairs(normed)]
    if prompts is not None:
        normed = block.norm(prompts)
        pairs.append(block.pairs(normed))
        if joins:
            queries, stream = _joined(queries, block.queries(normed)), _joined(stream, prompts)
        queries = queries.expand(-1, prompts.shape[1], -1, -1)
    queries = queries.unflatten(-1, (block.heads, -1))
    pairs = [each.unflatten(-1, (2, block.heads, -1)) for each in pairs]
    if frozen:
        mixed = attend(queries.expand(len(frozen[0]), -1, -1, -1, -1), pairs, *frozen)
    else:
        parts = (queries, *reduce(_joined, pairs).unbind(3))
        mixed = attention(*(part.flatten(0, 1).transpose(1, 2) for part in parts))
        mixed = mixed.transpose(1, 2).unflatten(0, queries.shape[:2])
    stream = stream + block.after_attention(mixed.flatten(3))
    return stream + block.mlp(stream), pairs[0]


def _joined(of_images: Tensor, of_prompts: Tensor) -> Tensor:
    shape = (
        max(len(of_images), len(of_prompts)),
        of_prompts.shape[1],
        *[-1] * (of_images.ndim - 2),
    )
    return torch.cat([of_images.expand(shape), of_prompts.expand(shape)], dim=2)
