"""A transformer block as every library's is viewed, and the one forward pass that serves all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad, scaled_dot_product_attention, silu

from fedprompt.client.model.stored_attention import CachedPatches, attend

TensorFn = Callable[[Tensor], Tensor]

_QUICK_GELU_SLOPE = 1.702


@dataclass(frozen=True)
class Block:
    norm: TensorFn
    queries: TensorFn
    pairs: TensorFn  # the keys, followed by the values
    heads: int
    after_attention: TensorFn
    mlp: TensorFn


def run_block(
    block: Block,
    stream: Tensor,
    kept: int,
    prompts: Tensor | None = None,
    joins: bool = False,
    frozen: Sequence[CachedPatches] = (),
    rotate: TensorFn | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs the first `kept` tokens of `stream` (images, groups, tokens, width) through a block.

    `frozen` has the patches' keys and their values, and `rotate` applies rotary positions. Also
    returns the stream's own keys and values, as (images, groups, tokens, 2, heads, head width).
    """
    normed = block.norm(stream)
    if kept < stream.shape[2]:
        stream = stream[:, :, :kept]
    queries, pairs = block.queries(normed[:, :, :kept]), [block.pairs(normed)]
    if prompts is not None:
        normed = block.norm(prompts)
        pairs.append(block.pairs(normed))
        if joins:
            queries, stream = (
                _join_tokens(queries, block.queries(normed)),
                _join_tokens(stream, prompts),
            )
        queries = queries.expand(-1, prompts.shape[1], -1, -1)
    queries = queries.unflatten(-1, (block.heads, -1))
    pairs = [each.unflatten(-1, (2, block.heads, -1)) for each in pairs]
    if rotate:
        keys, values = pairs[0].unbind(3)
        queries, pairs[0] = rotate(queries), torch.stack([rotate(keys), values], dim=3)
    if frozen:
        images = frozen[0].shape[0] if isinstance(frozen[0], Tensor) else len(frozen[0])
        mixed = attend(queries.expand(images, -1, -1, -1, -1), pairs, *frozen)
    else:
        parts = (queries, *reduce(_join_tokens, pairs).unbind(3))
        mixed = _attention(*(part.flatten(0, 1).transpose(1, 2) for part in parts))
        mixed = mixed.transpose(1, 2).unflatten(0, queries.shape[:2])
    stream = stream + block.after_attention(mixed.flatten(3))
    return stream + block.mlp(stream), pairs[0]


def read_prompts(block: Block, token: Tensor, prompts: Tensor) -> Tensor:
    """(images, groups, width): what a normed `token` (images, width) gets by attending to prompts.

    `prompts` are (1 or images, groups, tokens, width). A head may also attend to nothing, so that
    even a single prompt is read more by some images than by others.
    """
    queries = block.queries(token).unflatten(-1, (block.heads, -1))
    keys, values = block.pairs(block.norm(prompts)).unflatten(-1, (2, block.heads, -1)).unbind(3)
    scores = torch.einsum("ihd,igthd->ight", queries * queries.shape[-1] ** -0.5, keys)
    weights = pad(scores, (1, 0)).softmax(-1)[..., 1:]
    mixed = torch.einsum("ight,igthd->ighd", weights, values).flatten(2)
    return block.after_attention(mixed) - block.after_attention(torch.zeros_like(mixed[:1, :1]))


def projections(weight: Tensor, bias: Tensor | None) -> tuple[TensorFn, TensorFn]:
    """A block's `queries` and `pairs`, from one layer for all three."""
    width = len(weight) // 3
    bias = torch.zeros_like(weight[:, 0]) if bias is None else bias
    return FrozenLinear(weight[:width], bias[:width]), FrozenLinear(weight[width:], bias[width:])


def joined_projections(*layers: nn.Linear) -> tuple[TensorFn, TensorFn]:
    """The same from three layers, which then share the joined weights' memory."""
    weight = torch.cat([layer.weight for layer in layers])
    for layer, own in zip(layers, weight.chunk(3), strict=True):
        layer.weight.data = own
    zeros = weight.new_zeros(len(weight) // 3)
    return projections(weight, torch.cat([zeros if x.bias is None else x.bias for x in layers]))


def quick_gelu_mlp(first: nn.Linear, second: nn.Linear) -> TensorFn:
    """x * sigmoid(a * x) is silu(a * x) / a, and a is applied where the rows are narrow."""
    slope = _QUICK_GELU_SLOPE
    up, down = (FrozenLinear(each.weight, slope * each.bias) for each in (first, second))
    return lambda tokens: down(silu(up(slope * tokens))) / slope


def _attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Over (images, heads, tokens, head width)."""
    # In bf16 on a processor, the fused kernel's backward pass is far slower than plain products.
    if queries.is_cpu and queries.dtype == torch.bfloat16 and keys.requires_grad:
        return torch.softmax(queries * queries.shape[-1] ** -0.5 @ keys.mT, -1) @ values
    return scaled_dot_product_attention(queries, keys, values)


def _join_tokens(of_images: Tensor, of_prompts: Tensor) -> Tensor:
    # Not `len`, which would fix the number of images in an exported graph.
    images = (of_images if of_prompts.shape[0] == 1 else of_prompts).shape[0]
    shape = (images, of_prompts.shape[1], *[-1] * (of_images.ndim - 2))
    return torch.cat([of_images.expand(shape), of_prompts.expand(shape)], dim=2)


class FrozenLinear:
    """A linear layer whose weights take no gradient.

    A step of a few tokens spends most of its time fetching weights from memory. OpenAI's CLIP was
    published in fp16, so its weights can be fetched at half the size and widened in the processor's
    registers. The arithmetic stays fp32, and no weight is rounded.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias  # (outputs, inputs) and (outputs)

    def __call__(self, rows: Tensor) -> Tensor:
        # An exported graph has no packed product.
        if torch.compiler.is_compiling() or not self.is_packed:
            return linear(rows, self.weight, self.bias)
        product: Tensor = _PackedProduct.apply(rows, self)
        return product

    @cached_property
    def is_packed(self) -> bool:
        weight = self.weight
        return (
            weight.is_cpu
            and weight.dtype == torch.float32
            and torch.backends.quantized.engine in ("x86", "fbgemm")
            and weight.half().float().equal(weight)
        )

    @cached_property
    def packed(self) -> Any:
        return torch.ops.quantized.linear_prepack_fp16(self.weight, self.bias)

    @cached_property
    def packed_backward(self) -> Any:
        return torch.ops.quantized.linear_prepack_fp16(self.weight.T.contiguous(), None)


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: FrozenLinear) -> Tensor:
        ctx.layer = layer
        product: Tensor = torch.ops.quantized.linear_dynamic_fp16(rows, layer.packed)
        return product

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Privacy takes several images' backward passes as one, which the packed product cannot.
        if torch._C._functorch.is_batchedtensor(gradient):
            return gradient @ ctx.layer.weight, None
        return torch.ops.quantized.linear_dynamic_fp16(gradient, ctx.layer.packed_backward), None
