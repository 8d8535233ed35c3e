"""The families of transformers that take prompts, each as a view of its modules."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import QuickGELUActivation

from fedprompt.client.model.bidirectional_text import PaddedTextTower
from fedprompt.client.model.blocks import (
    Block,
    FrozenLinear,
    TensorFn,
    joined_projections,
    quick_gelu_mlp,
)
from fedprompt.client.model.causal_text import CausalTextTower
from fedprompt.client.model.image_tower import Rotary, ViTParts
from fedprompt.client.model.text_tower import TextParts, TextTower

_UNCHANGED = nn.Identity()


def _vit(model: Any, size: int) -> ViTParts:
    """Also DeiT, whose distillation token follows the class token."""
    return ViTParts(
        embed=lambda pixels: model.embeddings(pixels, interpolate_pos_encoding=True),
        first_norm=_UNCHANGED,
        blocks=[
            _block(x, x.attention, x.layernorm_before, x.layernorm_after) for x in model.layers
        ],
        head=lambda tokens: model.layernorm(tokens[:, 0]),
        lead=1 + hasattr(model.embeddings, "distillation_token"),
    )


def _dinov2(model: Any, size: int) -> ViTParts:
    return ViTParts(
        embed=model.embeddings,
        first_norm=_UNCHANGED,
        blocks=[_block(x, x.attention, x.norm1, x.norm2) for x in model.encoder.layer],
        head=lambda tokens: model.layernorm(tokens[:, 0]),
        lead=1 + getattr(model.config, "num_register_tokens", 0),
    )


def _dinov3(model: Any, size: int) -> ViTParts:
    cosines, sines = model.rotary_emb(torch.zeros(1, 3, size, size, device=model.device))
    return ViTParts(
        embed=model.embeddings,
        first_norm=_UNCHANGED,
        blocks=[_block(x, x.attention, x.norm1, x.norm2) for x in model.model.layer],
        head=lambda tokens: model.norm(tokens[:, 0]),
        lead=1 + model.config.num_register_tokens,
        rotary=Rotary(torch.cat([sines, cosines], dim=-1), in_halves=True),
    )


def _clip(model: Any, size: int) -> ViTParts:
    tower = getattr(model, "vision_model", model)
    projection = getattr(model, "visual_projection", _UNCHANGED)
    return ViTParts(
        embed=lambda pixels: tower.embeddings(pixels, interpolate_pos_encoding=True),
        first_norm=tower.pre_layrnorm,
        blocks=_clip_blocks(tower),
        head=lambda tokens: projection(tower.post_layernorm(tokens[:, 0])),
    )


def _siglip(model: Any, size: int) -> ViTParts:
    """Also SigLIP 2. One that was saved without its pooling head has its patches averaged."""
    tower = getattr(model, "vision_model", model)
    pool = tower.head if tower.use_head else lambda tokens: tokens.mean(1)

    def embed(pixels: Tensor) -> Tensor:
        inputs = _inputs(tower.embeddings.forward, tower.config, pixels)
        tokens: Tensor = tower.embeddings(**inputs)
        return tokens

    return ViTParts(
        embed=embed,
        first_norm=_UNCHANGED,
        blocks=_clip_blocks(tower),
        head=lambda tokens: pool(tower.post_layernorm(tokens)),
        lead=0,
        pools_patches=True,
    )


# By `model_type`.
VITS: dict[str, Callable[[Any, int], ViTParts]] = {
    "vit": _vit,
    "deit": _vit,
    "dinov2": _dinov2,
    "dinov2_with_registers": _dinov2,
    "dinov3_vit": _dinov3,
    "clip": _clip,
    "siglip": _siglip,
    "siglip2": _siglip,
}


def text_tower(model: Any, tokenizer: Any) -> TextTower:
    text, is_clip = model.text_model, hasattr(model, "text_projection")
    projection = model.text_projection if is_clip else text.head
    parts = TextParts(
        text.embeddings.token_embedding,
        text.embeddings.position_embedding.weight,
        _clip_blocks(text),
        lambda tokens: projection(text.final_layer_norm(tokens)),
    )
    if is_clip:
        return CausalTextTower(parts, tokenizer)
    return PaddedTextTower(parts, tokenizer, tokenizer.pad_token_id)


def library_features(model: Any, kind: str, pixels: Tensor) -> Tensor:
    """Any model's pooled output. Without one, its class token or the mean of its last layer."""
    forward = getattr(model, "get_image_features", model.forward)
    output = forward(**_inputs(forward, getattr(model, "vision_model", model).config, pixels))
    for name in ("image_embeds", "pooler_output"):
        if (features := getattr(output, name, None)) is not None:
            return torch.flatten(features, 1)
    hidden: Tensor = output.last_hidden_state
    if hidden.ndim == 4:
        return hidden.mean((2, 3))
    return hidden[:, 0] if kind in ("vit", "deit") else hidden.mean(1)


def _inputs(forward: Callable[..., Any], config: Any, pixels: Tensor) -> dict[str, Any]:
    inputs: dict[str, Any] = {"pixel_values": pixels, "interpolate_pos_encoding": True}
    taken = signature(forward).parameters
    if "spatial_shapes" in taken:  # SigLIP 2 at any shape takes its patches ready cut.
        side = config.patch_size
        cut = pixels.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
        inputs["pixel_values"] = patches = cut.flatten(3).flatten(1, 2)
        inputs["spatial_shapes"] = torch.tensor(cut.shape[1:3]).expand(pixels.shape[0], 2)
        inputs["pixel_attention_mask"] = torch.ones_like(patches[..., 0], dtype=torch.bool)
    return {name: value for name, value in inputs.items() if name in taken}


def _clip_blocks(tower: Any) -> list[Block]:
    return [_block(x, x.self_attn, x.layer_norm1, x.layer_norm2) for x in tower.encoder.layers]


def _block(layer: Any, attention: Any, first_norm: TensorFn, second_norm: TensorFn) -> Block:
    first, second = (getattr(layer, f"layer_scale{number}", _UNCHANGED) for number in (1, 2))
    out = attention.o_proj if hasattr(attention, "o_proj") else attention.out_proj
    merge, mlp = FrozenLinear(out.weight, out.bias), layer.mlp
    if isinstance(getattr(mlp, "activation_fn", None), QuickGELUActivation):
        mlp = quick_gelu_mlp(mlp.fc1, mlp.fc2)
    return Block(
        first_norm,
        *joined_projections(attention.q_proj, attention.k_proj, attention.v_proj),
        heads=attention.config.num_attention_heads,
        after_attention=lambda x: first(merge(x)),
        mlp=lambda x: second(mlp(second_norm(x))),
    )
