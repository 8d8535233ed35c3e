"""timm's models. Those built on its `VisionTransformer` or `Eva`, as DINOv3 is, take prompts."""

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


class TimmNetwork(Network):
    model: Any

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self._folder, self._config = folder, config
        weights = read_weights(folder)
        self.model = self.visual = timm.create_model(
            f"{store.LOCAL_DIR}{folder.resolve()}",
            pretrained=True,
            pretrained_cfg_overlay={"source": "", "state_dict": weights, "custom_load": False},
            num_classes=0,
            **_undeclared_arguments(config, weights),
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
        preprocess: Preprocess = create_transform(**self._data | {"input_size": (3, size, size)})
        return preprocess

    def encode_image(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.model(pixels)
        return features

    def vit_parts(self, size: int) -> ViTParts:
        return vit_parts(self.model, size)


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
