"""The frozen ViT with visual prompts.

Prompts have the shape (groups, depth, tokens, width), or with a first axis more, a set for each
image. Those of each layer replace the ones before, and the deepest go on to the end. Features
come back at the model's own length.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

from fedprompt.client.model.blocks import Block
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
        self._class_token, self._patches = tokens[:, :1].clone(), tokens.shape[1] - 1

    def training_bytes(self, prompts: Tensor) -> int:
        """About what one image holds between the forward and the backward pass of `full`."""
        groups, _, tokens, _ = prompts.shape[-4:]
        return groups * (1 + self._patches + tokens) * self.width * self.layers * _KEPT_WIDTHS * 4

    def pooled_layers(self, count: int) -> list[int]:
        """Evenly spaced over the upper half, or over all layers if that has too few."""
        first = min(self.layers // 2, self.layers - count)
        return [first + index * (self.layers - first) // count for index in range(count)]

    @torch.no_grad()
    def frozen_pass(self, pixels: Tensor, precision: torch.dtype = torch.half) -> FrozenPass:
        """`precision` is that of the context."""
        stream = self.parts.first_norm(self.parts.embed(pixels))[:, None]
        shape = (len(pixels), self.layers, 2, self.parts.blocks[0].heads, self._patches)
        context = pixels.new_empty(*shape, self.width // shape[3], dtype=precision)
        for index, block in enumerate(self.parts.blocks):
            kept = 1 if index == self.layers - 1 else stream.shape[2]
            stream, keys_values = _layer(block, stream, kept)
            context[:, index] = keys_values[:, :, :, 0, 1:].transpose(0, 1)
        return FrozenPass(self.parts.head(stream[:, 0, 0]), context)

    def full(self, pixels: Tensor, prompts: Tensor) -> Tensor:
        """(groups, images, features), with everything attending to everything."""
        return self._run(self.parts.embed(pixels), prompts, None)

    def read_only(self, context: Sequence[Tensor] | Tensor, prompts: Tensor) -> Tensor:
        """(groups, images, features), from a class token and prompts that read the frozen pass."""
        return self._run(self._class_token.expand(len(context), 1, -1), prompts, list(context))

    def _run(self, tokens: Tensor, prompts: Tensor, context: list[Tensor] | None) -> Tensor:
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
            frozen = None if context is None else [entry[index] for entry in context]
            kept = 1 if is_last else stream.shape[2]
            stream, _ = _layer(block, stream, kept, fresh, joins, frozen)
        return self.parts.head(stream[:, :, 0]).transpose(0, 1)


def _layer(
    block: Block,
    stream: Tensor,
    kept: int,
    prompts: Tensor | None = None,
    joins: bool = False,
    frozen: list[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs the first `kept` tokens of `stream` (images, groups, tokens, width) through a block.

    Also returns the keys and values, as (2, images, heads, groups, tokens, head width).
    """
    width, weight, bias = stream.shape[-1], block.qkv_weight, block.qkv_bias
    normed = block.norm(stream)
    if kept < stream.shape[2]:
        stream = stream[:, :, :kept]
    queries = linear(normed[:, :, :kept], weight[:width], bias[:width])
    pairs = linear(normed, weight[width:], bias[width:])
    if prompts is not None:
        normed = block.norm(prompts)
        pairs = _joined(pairs, linear(normed, weight[width:], bias[width:]))
        if joins:
            queries = _joined(queries, linear(normed, weight[:width], bias[:width]))
            stream = _joined(stream, prompts)
    queries = queries.expand(*pairs.shape[:2], -1, -1).unflatten(-1, (block.heads, -1))
    pairs = pairs.unflatten(-1, (2, block.heads, -1))
    by_head = pairs.permute(3, 0, 4, 1, 2, 5)
    if frozen is None:
        batched = (part.flatten(0, 1).transpose(1, 2) for part in (queries, *pairs.unbind(3)))
        mixed = scaled_dot_product_attention(*batched).transpose(1, 2)
        mixed = mixed.unflatten(0, pairs.shape[:2])
    else:
        mixed = _attend_with_frozen(queries.permute(0, 3, 1, 2, 4), by_head, frozen)
        mixed = mixed.permute(0, 2, 3, 1, 4)
    stream = stream + block.after_attention(mixed.flatten(3))
    return stream + block.mlp(stream), by_head


def _joined(of_images: Tensor, of_prompts: Tensor) -> Tensor:
    shape = (len(of_images), of_prompts.shape[1], -1, -1)
    return torch.cat([of_images.expand(shape), of_prompts.expand(shape)], dim=2)


def _attend_with_frozen(queries: Tensor, pairs: Tensor, frozen: list[Tensor]) -> Tensor:
    """One softmax over the patches and a group's own tokens, without copying patches per group."""
    groups_and_tokens = queries.shape[2:4]
    patch_keys, patch_values = ([entry[kind] for entry in frozen] for kind in (0, 1))
    queries = queries * queries.shape[-1] ** -0.5
    on_patches = _times_stored(queries.flatten(2, 3), [keys.mT for keys in patch_keys])
    on_patches = on_patches.unflatten(2, groups_and_tokens)
    weights = torch.cat([on_patches, queries @ pairs[0].mT], dim=-1).softmax(-1)
    patches = on_patches.shape[-1]
    from_patches = _times_stored(weights[..., :patches].flatten(2, 3), patch_values)
    return from_patches.view_as(queries) + weights[..., patches:] @ pairs[1]


def _times_stored(left: Tensor, stored: list[Tensor]) -> Tensor:
    """`left[i] @ stored[i]` for each image."""
    if left.is_cuda:
        return left @ torch.stack(stored).to(left.dtype)
    product: Tensor = _TimesStored.apply(left, stored)
    return product


class _TimesStored(torch.autograd.Function):
    """Widens one image's fp16 values at a time, which then stay in the processor's cache.

    Autograd would keep a float32 copy of the whole batch's for the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, left: Tensor, stored: list[Tensor]) -> Tensor:
        ctx.stored = stored
        wide = torch.empty_like(stored[0], dtype=left.dtype)
        return torch.stack([torch.bmm(a, wide.copy_(b)) for a, b in zip(left, stored, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _times_stored(gradient, [entry.mT for entry in ctx.stored]), None
