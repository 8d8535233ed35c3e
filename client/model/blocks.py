"""One view of open_clip's and timm's transformer blocks, so that one forward pass serves both."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from open_clip.transformer import QuickGELU
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu

from fedprompt.client.model.linear import FrozenLinear

Step = Callable[[Tensor], Tensor]

_QUICK_GELU_SLOPE = 1.702


@dataclass(frozen=True)
class Block:
    norm: Step
    queries: Step
    pairs: Step  # the keys, followed by the values
    heads: int
    after_attention: Step
    mlp: Step


def open_clip_block(layer: Any) -> Block:
    is_quick = isinstance(getattr(layer.mlp, "gelu", None), QuickGELU) and len(layer.mlp) == 3
    mlp = _quick_gelu_mlp(layer.mlp) if is_quick else layer.mlp
    merge = FrozenLinear(layer.attn.out_proj.weight, layer.attn.out_proj.bias)
    return Block(
        layer.ln_1,
        *_projections(layer.attn.in_proj_weight, layer.attn.in_proj_bias),
        heads=layer.attn.num_heads,
        after_attention=lambda x: layer.ls_1(merge(x)),
        mlp=lambda x: layer.ls_2(mlp(layer.ln_2(x))),
    )


def timm_block(layer: Any) -> Block:
    return Block(
        layer.norm1,
        *_projections(layer.attn.qkv.weight, layer.attn.qkv.bias),
        heads=layer.attn.num_heads,
        after_attention=lambda x: layer.ls1(layer.attn.proj(x)),
        mlp=lambda x: layer.ls2(layer.mlp(layer.norm2(x))),
    )


def attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Over (images, heads, tokens, head width)."""
    # In bf16 on a processor, the fused kernel's backward pass is far slower than plain products.
    if queries.is_cpu and queries.dtype == torch.bfloat16 and keys.requires_grad:
        return torch.softmax(queries * queries.shape[-1] ** -0.5 @ keys.mT, -1) @ values
    return scaled_dot_product_attention(queries, keys, values)


def _projections(weight: Tensor, bias: Tensor | None) -> tuple[Step, Step]:
    width = weight.shape[1]
    bias = torch.zeros_like(weight[:, 0]) if bias is None else bias
    return FrozenLinear(weight[:width], bias[:width]), FrozenLinear(weight[width:], bias[width:])


def _quick_gelu_mlp(mlp: Any) -> Step:
    """x * sigmoid(a * x) is silu(a * x) / a, and a is applied where the rows are narrow."""
    slope = _QUICK_GELU_SLOPE
    up, down = (FrozenLinear(each.weight, slope * each.bias) for each in (mlp.c_fc, mlp.c_proj))
    return lambda tokens: down(silu(up(slope * tokens))) / slope
