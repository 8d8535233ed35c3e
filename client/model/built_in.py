"""Builds the two backbones that have no repository of their own: `tiny` and `vit-minilm`.

Stored runs name them by their fingerprints, so nothing here may change a weight.
"""

import json
import math
from pathlib import Path
from typing import Any

import open_clip
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedprompt.client.model import store
from fedprompt.common.seeding import generator

_TINY: dict[str, Any] = {
    "embed_dim": 32,
    "vision_cfg": {"image_size": 32, "layers": 2, "width": 64, "head_width": 16, "patch_size": 8},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 2},
}
# The key in the folder's config that tells the loader to put `UnitProjection` in place.
UNIT_PROJECTION = "fedprompt_unit_text_projection"

_VIT = "google/vit-base-patch16-224"
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_RIDGE_PENALTY = 0.3
_LAYERS = 12
_VIT_MINILM = {
    "model_cfg": {
        "embed_dim": 768,
        "vision_cfg": {
            "timm_model_name": "vit_base_patch16_224",
            "timm_pool": "token",
            "timm_proj": "none",
            "image_size": 224,
        },
        "text_cfg": {
            "hf_model_name": _MINILM,
            "hf_tokenizer_name": _MINILM,
            "hf_pooler_type": "mean_pooler",
            "hf_proj_type": "linear",
            "context_length": 128,
        },
    },
    "preprocess_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3, "interpolation": "bilinear"},
    UNIT_PROJECTION: True,
}
_TIMM_NAMES = {
    "norm1": "layernorm_before",
    "attn.proj": "attention.output.dense",
    "norm2": "layernorm_after",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


def build_tiny(folder: Path) -> None:
    """A small, seeded, untrained CLIP that runs the real code in tests and scale benchmarks."""
    weights = {}
    for name, parameter in open_clip.CLIP(**_TINY).state_dict().items():
        # Uniform draws from numpy are the same on every processor; torch's initialisers are not.
        values = generator(0, "tiny", name).random(tuple(parameter.shape)) * 2 - 1
        if name == "logit_scale":
            weights[name] = torch.tensor(3.0)
        elif parameter.ndim == 1 and name.endswith(".weight"):
            weights[name] = torch.ones_like(parameter)
        elif parameter.ndim == 1 or "embedding" in name:
            weights[name] = torch.tensor(values * 0.04).float()
        else:
            weights[name] = torch.tensor(values * (3 / parameter[0].numel()) ** 0.5).float()
    safetensors.torch.save_file(weights, folder / store.WEIGHTS)
    (folder / store.CONFIG).write_text(json.dumps({"model_cfg": _TINY}))


class UnitProjection(nn.Linear):
    """An affine map of the sentence embedding at unit length."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(normalize(input, dim=-1))


def build_vit_minilm(folder: Path, downloads: Path) -> None:
    """An ImageNet ViT and a sentence encoder, joined by a fitted linear map.

    The ViT's classifier has one row for each ImageNet name. A ridge regression from the sentence
    encoder's embedding of the name to that row serves as the text projection.
    """
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel, AutoTokenizer

    vit = safetensors.torch.load_file(
        hf_hub_download(_VIT, "model.safetensors", cache_dir=downloads)
    )
    tokenizer = AutoTokenizer.from_pretrained(_MINILM, cache_dir=downloads)
    encoder = AutoModel.from_pretrained(
        _MINILM, cache_dir=downloads, add_pooling_layer=False
    ).eval()
    encoder.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    weights = {f"visual.trunk.{name}": value for name, value in _as_timm(vit).items()}
    weights |= {f"text.transformer.{k}": v.clone() for k, v in encoder.state_dict().items()}
    sentences = [f"a photo of a {name}." for name in open_clip.IMAGENET_CLASSNAMES]
    embeddings = []
    encoder.double()
    for start in range(0, len(sentences), 100):
        tokens = tokenizer(sentences[start : start + 100], padding=True, return_tensors="pt")
        with torch.no_grad():
            hidden = encoder(**tokens).last_hidden_state
        embeddings.append(normalize((hidden * tokens.attention_mask[..., None]).sum(1), dim=-1))
    weights |= _fit_projection(torch.cat(embeddings), vit["classifier.weight"].double())
    weights["logit_scale"] = torch.tensor(math.log(100))
    safetensors.torch.save_file(weights, folder / store.WEIGHTS)
    (folder / store.CONFIG).write_text(json.dumps(_VIT_MINILM))


def _fit_projection(embeddings: Tensor, classifier: Tensor) -> dict[str, Tensor]:
    """Fitted in float64 and rounded to float16, so that every machine gets the same fingerprint."""
    mean = embeddings.mean(0)
    inputs, targets = embeddings - mean, normalize(classifier - classifier.mean(0), dim=-1)
    penalty = _RIDGE_PENALTY * torch.eye(inputs.shape[1], dtype=torch.float64)
    matrix = torch.linalg.solve(inputs.T @ inputs + penalty, inputs.T @ targets)
    fitted = {"text.proj.weight": matrix.T, "text.proj.bias": -mean @ matrix}
    return {name: value.half().float().contiguous() for name, value in fitted.items()}


def _as_timm(vit: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {
        "cls_token": vit["vit.embeddings.cls_token"],
        "pos_embed": vit["vit.embeddings.position_embeddings"],
    }
    for kind in ("weight", "bias"):
        weights[f"patch_embed.proj.{kind}"] = vit[
            f"vit.embeddings.patch_embeddings.projection.{kind}"
        ]
        weights[f"norm.{kind}"] = vit[f"vit.layernorm.{kind}"]
        for index in range(_LAYERS):
            layer = f"vit.encoder.layer.{index}"
            for ours, theirs in _TIMM_NAMES.items():
                weights[f"blocks.{index}.{ours}.{kind}"] = vit[f"{layer}.{theirs}.{kind}"]
            weights[f"blocks.{index}.attn.qkv.{kind}"] = torch.cat(
                [vit[f"{layer}.attention.attention.{p}.{kind}"] for p in ("query", "key", "value")]
            )
    return weights
