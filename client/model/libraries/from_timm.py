"""timm's models. Those built on its `VisionTransformer` or `Eva`, as DINOv3 is, take prompts."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import create_transform, resolve_data_config
from timm.layers import Attention, SwiGLUPacked
from timm.models import eva, vision_transformer
from torch import Tensor, nn

from fedprompt.client.model import store
from fedprompt.client.model.blocks import Block, TensorFn, joined_projections, projections
from fedprompt.client.model.image_tower import Rotary, ViTParts
from fedprompt.client.model.libraries.network import Network, Preprocess
from fedprompt.client.model.libraries.weights import hash_weights, read_weights

_VITS = (vision_transformer.VisionTransformer, eva.Eva)
_BLOCKS = ((vision_transformer.Block, Attention), (eva.EvaBlock, eva.EvaAttention))
# By the weights' tag, where the config names an architecture of another shape.
_SHAPES = {
    "uni2-h": {"depth": 24, "embed_dim": 1536, "num_heads": 24, "mlp_ratio": 2.66667 * 2}
    | {"reg_tokens": 8, "no_embed_class": True}
}
# H-optimus is known by the mean of its training tiles. Its config leaves the crop to timm.
_H_OPTIMUS_MEAN = (0.707223, 0.578729, 0.703617)
_QUICK_GELU = "runs with QuickGELU, as it was trained"
_NO_CROP = "sees the whole tile, as its model card says"
_PATCH_MEAN = "gives its class token joined with the mean of its patches, as its model card says"


class TimmNetwork(Network):
    model: Any

    def __init__(self, folder: Path, config: dict[str, Any], corrected: bool) -> None:
        """Corrections follow from the files alone, so that a copy under another name has them."""
        self._folder, self._config = folder, config
        weights = read_weights(folder)
        arguments = _undeclared_arguments(config, weights)
        self.corrections = _find_corrections(config, arguments) if corrected else ()
        if _QUICK_GELU in self.corrections:
            arguments["act_layer"] = "quick_gelu"
        self.model = self.visual = timm.create_model(
            f"{store.LOCAL_DIR}{folder.resolve()}",
            pretrained=True,
            pretrained_cfg_overlay={"source": "", "state_dict": weights, "custom_load": False},
            num_classes=0,
            **arguments,
        )
        if isinstance(self.model, _VITS) and not self.model.global_pool:
            self.model.global_pool = "token" if self.model.cls_token is not None else "avg"
        self._data = resolve_data_config(model=self.model)
        self.native_size = min(self._data["input_size"][1:])
        self.patch_size = patch_size(self.model)

    def fingerprint(self, size: int) -> str:
        description = {
            "model": {key: self._config.get(key) for key in ("architecture", "model_args")},
            "preprocessing": self._data,
            "image_size": size,
        }
        return hash_weights(description, read_weights(self._folder))

    def resize(self, size: int) -> Preprocess:
        made_for = getattr(getattr(self.model, "patch_embed", None), "img_size", None)
        if made_for and tuple(made_for) != (size, size) and hasattr(self.model, "set_input_size"):
            self.model.set_input_size(img_size=(size, size))
        steps = self._data | {"input_size": (3, size, size)}
        if _NO_CROP in self.corrections:
            steps["crop_pct"] = 1.0
        preprocess: Preprocess = create_transform(**steps)
        return preprocess

    def encode_image(self, pixels: Tensor) -> Tensor:
        if _PATCH_MEAN in self.corrections:
            return self._join_patch_mean(self.model.forward_features(pixels))
        features: Tensor = self.model(pixels)
        return features

    def vit_parts(self, size: int) -> ViTParts:
        parts = vit_parts(self.model, size)
        if _PATCH_MEAN not in self.corrections:
            return parts
        return replace(
            parts,
            head=lambda tokens: self._join_patch_mean(self.model.norm(tokens)),
            pools_patches=True,
        )

    def _join_patch_mean(self, tokens: Tensor) -> Tensor:
        """(images, 2 * width), without the register tokens."""
        return torch.cat([tokens[:, 0], tokens[:, self.model.num_prefix_tokens :].mean(1)], dim=1)


def _find_corrections(config: dict[str, Any], undeclared: dict[str, Any]) -> tuple[str, ...]:
    """Where a model's card, or timm's note on its weights, says more than its config."""
    architecture, described = config["architecture"], config.get("pretrained_cfg", config)
    # timm lists such weights under both names, and their repository has the plain one's config.
    twin = f"{architecture.replace('_clip_', '_clip_quickgelu_')}.{described.get('tag')}"
    is_virchow = architecture == "vit_huge_patch14_224" and "mlp_layer" in undeclared
    applies = {
        _QUICK_GELU: "_clip_" in architecture and timm.is_model_pretrained(twin),
        _NO_CROP: tuple(described.get("mean", ())) == _H_OPTIMUS_MEAN
        and described.get("crop_pct") != 1,
        _PATCH_MEAN: is_virchow and (config.get("model_args") or {}).get("global_pool") == "",
    }
    return tuple(correction for correction, is_needed in applies.items() if is_needed)


def _undeclared_arguments(config: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    """What the cards of UNI, Virchow and H0 tell their users to pass, since no config holds it."""
    if not config["architecture"].startswith("vit_"):
        return {}
    arguments: dict[str, Any] = {"init_values": 1e-5} if "blocks.0.ls1.gamma" in weights else {}
    up, down = (weights.get(f"blocks.0.mlp.{name}.weight") for name in ("fc1", "fc2"))
    if up is not None and down is not None and len(up) == 2 * down.shape[1]:
        arguments |= {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
    return arguments | _SHAPES.get(config.get("pretrained_cfg", {}).get("tag"), {})


def patch_size(model: Any) -> int | None:
    """`None` for a model whose blocks are not the usual ones."""
    if not isinstance(model, _VITS) or getattr(model, "rope_mixed", False):
        return None
    if any((type(each), type(getattr(each, "attn", None))) not in _BLOCKS for each in model.blocks):
        return None
    return int(model.patch_embed.patch_size[0])


def vit_parts(model: Any, size: int) -> ViTParts:
    def positioned(pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        tokens = model._pos_embed(model.patch_embed(pixels))
        return tokens if isinstance(tokens, tuple) else (tokens, None)

    angles = positioned(model.patch_embed.proj.weight.new_zeros(1, 3, size, size))[1]
    in_halves = getattr(model.blocks[0].attn, "rotate_half", False)
    return ViTParts(
        embed=lambda pixels: positioned(pixels)[0],
        first_norm=model.norm_pre,
        blocks=list(map(_block, model.blocks)),
        head=lambda tokens: model.forward_head(model.norm(tokens)),
        lead=model.num_prefix_tokens,
        pools_patches=model.global_pool != "token",
        rotary=None if angles is None else Rotary(angles, in_halves),
    )


def _block(layer: Any) -> Block:
    attn = layer.attn
    if attn.qkv is None:
        queries, pairs = joined_projections(attn.q_proj, attn.k_proj, attn.v_proj)
    elif getattr(attn, "q_bias", None) is None:
        queries, pairs = projections(attn.qkv.weight, attn.qkv.bias)
    else:
        bias = torch.cat([attn.q_bias, attn.k_bias, attn.v_bias])
        queries, pairs = projections(attn.qkv.weight, bias)
    if not isinstance(attn.q_norm, nn.Identity):
        queries, pairs = (
            _with_head_norm(queries, attn.q_norm, attn),
            _with_head_norm(pairs, attn.k_norm, attn),
        )
    first, second = (_layer_scale(layer, number) for number in (1, 2))
    return Block(
        layer.norm1,
        queries,
        pairs,
        heads=attn.num_heads,
        after_attention=lambda x: first(attn.proj(attn.norm(x))),
        mlp=lambda x: second(layer.mlp(layer.norm2(x))),
    )


def _with_head_norm(project: TensorFn, norm: TensorFn, attn: Any) -> TensorFn:
    """Each head's queries or keys, but not the values that follow the keys."""

    def step(tokens: Tensor) -> Tensor:
        own, values = project(tokens).tensor_split([tokens.shape[-1]], dim=-1)
        own = norm(own.unflatten(-1, (attn.num_heads, -1))).flatten(-2)
        return torch.cat([own.to(values.dtype), values], dim=-1)

    return step


def _layer_scale(layer: Any, number: int) -> TensorFn:
    if (gamma := getattr(layer, f"gamma_{number}", None)) is not None:
        return lambda tokens: gamma * tokens
    return getattr(layer, f"ls{number}", nn.Identity())
