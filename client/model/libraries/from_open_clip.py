"""open_clip's models. Their image tower may be timm's, and their text tower transformers'."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import open_clip
import torch
from open_clip.transformer import QuickGELU, VisionTransformer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedprompt.client.model import store
from fedprompt.client.model.bidirectional_text import BertTextTower, PaddedTextTower
from fedprompt.client.model.blocks import Block, FrozenLinear, projections, quick_gelu_mlp
from fedprompt.client.model.built_in import UNIT_PROJECTION, UnitProjection
from fedprompt.client.model.causal_text import CausalTextTower
from fedprompt.client.model.image_tower import ViTParts
from fedprompt.client.model.libraries.network import Network, Preprocess
from fedprompt.client.model.libraries.weights import TOKENIZER_PROBE, drop_keys, hash_weights
from fedprompt.client.model.text_tower import TextParts, TextTower

_WEIGHT_FILES = (store.WEIGHTS, "open_clip_pytorch_model.bin", "*.safetensors", "*.bin", "*.pth")
_PREPROCESSING = ("mean", "std", "interpolation", "resize_mode", "fill_color")
# These say where a part came from, which differs between a download and a copied folder.
_SOURCES = ("hf_model_name", "hf_tokenizer_name", "hf_model_pretrained", "timm_model_pretrained")
_ENCODER = ("model_type", "hidden_act", "num_attention_heads", "layer_norm_eps", "pad_token_id")
_DRAWS = ("normal_", "uniform_", "kaiming_uniform_")


class OpenClipNetwork(Network):
    model: Any
    visual: Any

    def __init__(self, model: Any, tokenizer: Any, config: dict[str, Any]) -> None:
        self.model, self.visual = model, model.visual
        self.tokenizer, self.config = tokenizer, config
        size = self.visual.image_size
        self.native_size = size if isinstance(size, int) else size[0]
        self.trunk = getattr(self.visual, "trunk", None)
        is_vit = isinstance(self.visual, VisionTransformer) and self.visual.attn_pool is None
        self.patch_size = self.visual.patch_size[0] if is_vit else None
        if self.trunk is not None:
            from fedprompt.client.model.libraries import from_timm

            self.patch_size = from_timm.patch_size(self.trunk)
        self.logit_scale = float(model.logit_scale.detach().exp())
        self.is_tuned = isinstance(getattr(self._text, "proj", None), UnitProjection)
        self.is_causal_open_clip = not config["text_cfg"].get("no_causal_mask")

    @classmethod
    def load(cls, folder: Path) -> Self:
        config = json.loads((folder / store.CONFIG).read_bytes())
        model = _create(folder, config)
        return cls(
            model, open_clip.get_tokenizer(f"{store.LOCAL_DIR}{folder}"), config["model_cfg"]
        )

    def fingerprint(self, size: int) -> str:
        tokenizer, encoder = self.tokenizer, getattr(self._text, "config", None)
        description = {
            "model": drop_keys(self.config, _SOURCES),
            "encoder": {key: getattr(encoder, key, None) for key in _ENCODER},
            "preprocessing": {key: self.visual.preprocess_cfg[key] for key in _PREPROCESSING},
            "image_size": size,
            "vocabulary": getattr(tokenizer, "encoder", None) or tokenizer.tokenizer.get_vocab(),
            "tokenizing": tokenizer.encode(TOKENIZER_PROBE, add_special_tokens=True),
        }
        batch_norms = {k: v for k, v in self.model.named_buffers() if ".running_" in k}
        return hash_weights(description, dict(self.model.named_parameters()) | batch_norms)

    def resize(self, size: int) -> Preprocess:
        visual = self.visual
        if size != self.native_size and self.trunk is not None:
            visual.set_input_size((size, size))
        elif size != self.native_size and isinstance(visual, VisionTransformer):
            from timm.layers import resample_abs_pos_embed

            grid, positions = [size // visual.patch_size[0]] * 2, visual.positional_embedding[None]
            resized = resample_abs_pos_embed(positions, grid, visual.grid_size)
            visual.positional_embedding = nn.Parameter(resized[0])
            visual.image_size, visual.grid_size = (size, size), tuple(grid)
        steps = open_clip.transform.PreprocessCfg(**visual.preprocess_cfg | {"size": size})
        preprocess: Preprocess = open_clip.transform.image_transform_v2(steps, is_train=False)
        return preprocess

    def encode_image(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.model.encode_image(pixels)
        return features

    def vit_parts(self, size: int) -> ViTParts:
        visual = self.visual
        if self.trunk is not None:
            from fedprompt.client.model.libraries import from_timm

            parts = from_timm.vit_parts(self.trunk, size)
            return replace(parts, head=lambda tokens: visual.head(parts.head(tokens)))

        def embed(pixels: Tensor) -> Tensor:
            patches = visual.conv1(pixels).flatten(2).transpose(1, 2)
            first = visual.class_embedding.expand(pixels.shape[0], 1, -1)
            tokens: Tensor = torch.cat([first, patches], dim=1) + visual.positional_embedding
            return tokens

        return ViTParts(
            embed=embed,
            first_norm=visual.ln_pre,
            blocks=list(map(_block, visual.transformer.resblocks)),
            head=lambda tokens: visual._pool(tokens)[0] @ visual.proj,
            pools_patches=visual.pool_type != "tok",
        )

    def text_tower(self) -> TextTower | None:
        """CoCa's, and others that are neither CLIP's, SigLIP's nor BERT-style, go unused."""
        text, config = self._text, self.config["text_cfg"]
        if config.get("hf_model_name"):
            is_bert = hasattr(getattr(text.transformer, "encoder", None), "layer")
            return BertTextTower(text, self.tokenizer) if is_bert else None
        if config.get("embed_cls") or config.get("text_arch", "clip") != "clip":
            return None

        def head(tokens: Tensor) -> Tensor:
            features: Tensor = text.ln_final(tokens)
            if isinstance(projection := text.text_projection, nn.Module):
                features = projection(features)
            elif projection is not None:
                features = features @ projection
            return features

        blocks = list(map(_block, text.transformer.resblocks))
        parts = TextParts(text.token_embedding, text.positional_embedding, blocks, head)
        pooling = config.get("pool_type", "argmax")
        if not config.get("no_causal_mask"):
            return CausalTextTower(parts, self.tokenizer) if pooling in ("argmax", "eos") else None
        if pooling != "last":
            return None
        return PaddedTextTower(parts, self.tokenizer, int(self.tokenizer([""])[0, -1]))

    def encode_text(self, texts: Sequence[str]) -> Tensor:
        tokens = self.tokenizer(list(texts)).to(self.model.logit_scale.device)
        features: Tensor = self.model.encode_text(tokens)
        return features

    @property
    def _text(self) -> Any:
        return getattr(self.model, "text", self.model)


def _block(layer: Any) -> Block:
    mlp = layer.mlp
    if isinstance(getattr(mlp, "gelu", None), QuickGELU) and len(mlp) == 3:
        mlp = quick_gelu_mlp(mlp.c_fc, mlp.c_proj)
    merge = FrozenLinear(layer.attn.out_proj.weight, layer.attn.out_proj.bias)
    return Block(
        layer.ln_1,
        *projections(layer.attn.in_proj_weight, layer.attn.in_proj_bias),
        heads=layer.attn.num_heads,
        after_attention=lambda x: layer.ls_1(merge(x)),
        mlp=lambda x: layer.ls_2(mlp(layer.ln_2(x))),
    )


class _NoRandomWeights(TorchFunctionMode):
    """Drawing them takes seconds, and the checkpoint must hold every parameter anyway."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _DRAWS:
            target = args[0] if args else kwargs["tensor"]
            if isinstance(target, nn.Parameter):
                return target
        return func(*args, **kwargs or {})


def _create(folder: Path, config: dict[str, Any]) -> Any:
    weights = next((path for name in _WEIGHT_FILES for path in sorted(folder.glob(name))), None)
    if weights is None:
        raise FileNotFoundError(f"it has no {store.WEIGHTS}")
    overrides = {}
    text = config["model_cfg"]["text_cfg"]
    if text.get("hf_model_name"):
        # Left as it is, the name would make open_clip ask the hub on every load.
        source = folder if (folder / "config.json").is_file() else Path(text["hf_model_name"])
        if not source.is_dir():
            raise FileNotFoundError(f"it lacks the config.json of its text tower, {source}")
        overrides["text_cfg"] = text | {"hf_model_name": str(source), "hf_model_pretrained": False}
    with _NoRandomWeights():
        model = open_clip.create_model(
            f"{store.LOCAL_DIR}{folder}", load_weights=False, pretrained_text=False, **overrides
        )
    if config.get(UNIT_PROJECTION):
        model.text.proj = UnitProjection(model.text.proj.in_features, model.text.proj.out_features)
    open_clip.load_checkpoint(model, str(weights))
    return model
