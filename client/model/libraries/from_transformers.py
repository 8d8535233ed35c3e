"""transformers' models. `families.py` has those that take prompts."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import center_crop

from fedprompt.client.model.image_tower import ViTParts
from fedprompt.client.model.libraries import families
from fedprompt.client.model.libraries.network import Network, Preprocess
from fedprompt.client.model.libraries.weights import (
    TOKENIZER_PROBE,
    drop_keys,
    hash_weights,
    read_weights,
)
from fedprompt.client.model.text_tower import TextTower

_AS_DATA = {"local_files_only": True, "trust_remote_code": False}
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
# Without any of these, transformers makes up a tokenizer that knows no word.
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "spiece.model", "tokenizer.model")
_BOOKKEEPING = ("transformers_version", "_name_or_path", "id2label", "label2id")
# Weights that a frozen pass does without.
_UNUSED = ("mask_token", "position_ids", "position_index", "num_batches_tracked")


def require_builtin(config: dict[str, Any]) -> None:
    """Some name a built-in type beside their own code, and would load as another model."""
    if any(name.startswith("AutoModel") for name in config.get("auto_map", ())):
        raise ValueError("it needs its repository's own code, which fedprompt never runs")
    if (kind := config.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise ValueError(f"its config.json is not timm's, and transformers has no model {kind!r}")


class TransformersNetwork(Network):
    model: Any
    visual: Any

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        require_builtin(config)
        self._folder, self._config = folder, config
        if not any((folder / name).exists() for name in _PROCESSOR_FILES):
            raise ValueError(f"it has no {_PROCESSOR_FILES[1]}, which says how images are prepared")
        self._kind: str = config["model_type"].removesuffix("_vision_model")
        self.model = _model(folder, self._kind)
        self.visual = getattr(self.model, "vision_model", self.model)
        is_known = self._kind in families.VITS
        self.patch_size = self.visual.config.patch_size if is_known else None
        self._processor = transformers.AutoImageProcessor.from_pretrained(folder, **_AS_DATA)
        if self._kind == "siglip2":  # Its own processor cuts images of any shape into patches.
            self._processor = _square_processor(self._processor)
        sides = {min(self._pixels(Image.new("RGB", (n, n))).shape[1:]) for n in (64, 96)}
        if len(sides) > 1 or not getattr(self._processor, "do_resize", True):
            raise ValueError(f"its {_PROCESSOR_FILES[1]} does not resize images to one size")
        self.native_size = sides.pop()
        self._tokenizer = None
        if is_known and hasattr(self.model, "text_model"):
            self.logit_scale = float(self.model.logit_scale.detach().exp())
            if any((folder / name).exists() for name in _TOKENIZER_FILES):
                self._tokenizer = _Tokenizer(folder, self.model.config.text_config)

    def fingerprint(self, size: int) -> str:
        """Of the files, since transformers renames and regroups weights from release to release."""
        paths, tokenizer = (self._folder / name for name in _PROCESSOR_FILES), self._tokenizer
        description = {
            "model": drop_keys(self._config, _BOOKKEEPING),
            "preprocessing": [json.loads(path.read_bytes()) for path in paths if path.exists()],
            "image_size": size,
            "vocabulary": tokenizer and tokenizer.own.get_vocab(),
            "tokenizing": tokenizer and tokenizer.encode(TOKENIZER_PROBE, add_special_tokens=True),
        }
        return hash_weights(description, read_weights(self._folder))

    def resize(self, size: int) -> Preprocess:
        """The processor's resizing and its crop keep their proportion."""
        scaled = {
            key: {name: round(side * size / self.native_size) for name, side in dict(sides).items()}
            for key in ("size", "crop_size")
            if (sides := getattr(self._processor, key, None))
        }

        def preprocess(image: Image.Image) -> Tensor:
            pixels: Tensor = center_crop(self._pixels(image, **scaled), [size, size])
            return pixels

        return preprocess

    def encode_image(self, pixels: Tensor) -> Tensor:
        return families.library_features(self.model, self._kind, pixels)

    def vit_parts(self, size: int) -> ViTParts:
        return families.VITS[self._kind](self.model, size)

    def text_tower(self) -> TextTower | None:
        return families.text_tower(self.model, self._tokenizer) if self._tokenizer else None

    def encode_text(self, texts: Sequence[str]) -> Tensor:
        assert self._tokenizer
        ids = self._tokenizer(texts).to(self.model.device)
        features: Tensor = self.model.get_text_features(input_ids=ids).pooler_output
        return features

    def _pixels(self, image: Image.Image, **sizes: dict[str, int]) -> Tensor:
        pixels: Tensor = self._processor(image, return_tensors="pt", **sizes).pixel_values[0]
        return pixels


class _Tokenizer:
    """With the interface of open_clip's. CLIP and SigLIP were trained on small letters."""

    def __init__(self, folder: Path, config: Any) -> None:
        self.own = transformers.AutoTokenizer.from_pretrained(folder, **_AS_DATA)
        self.context_length: int = config.max_position_embeddings
        if max(self.own.get_vocab().values()) >= config.vocab_size:
            raise ValueError(
                "its tokenizer has more words than the model, so it must belong to another model"
            )
        self.pad_token_id: int = self.own.pad_token_id

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(self.own.encode(text.strip().lower(), add_special_tokens=add_special_tokens))

    def __call__(self, texts: Sequence[str]) -> Tensor:
        padding = {"padding": "max_length", "max_length": self.context_length}
        rows = self.own([text.lower() for text in texts], padding_side="right", **padding)
        return torch.tensor(rows.input_ids)


def _model(folder: Path, kind: str) -> Any:
    read_weights(folder)  # For its plain message on a missing file, or one that holds code.
    config = transformers.AutoConfig.from_pretrained(folder, **_AS_DATA)
    if hasattr(config, "mask_ratio"):  # A masked autoencoder would hide patches at random.
        config.mask_ratio = 0.0
    if any(name.endswith("ForImageClassification") for name in config.architectures or ()):
        config = getattr(config, "vision_config", config)  # A fine-tuned CLIP keeps no text tower.
    is_projected = "CLIPVisionModelWithProjection" in (config.architectures or ())
    loader = transformers.CLIPVisionModelWithProjection if is_projected else transformers.AutoModel
    model, loading = loader.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        weights_only=True,
        # A config may name a kernel on the hub, which is code.
        attn_implementation="sdpa" if kind in families.VITS else "eager",
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **({"add_pooling_layer": False} if kind in ("vit", "deit") else {}),
        **_AS_DATA,
    )
    if missing := sorted(key for key in loading["missing_keys"] if not key.endswith(_UNUSED)):
        raise ValueError(f"its weights lack {missing[0]}, which would be left random")
    # A head's weights lie outside the model's own parts.
    prefix, parts = f"{model.base_model_prefix}.", dict(model.named_children())
    unfit = [key for key, *_ in loading["mismatched_keys"]] + [
        key
        for key in loading["unexpected_keys"]
        if key.removeprefix(prefix).partition(".")[0] in parts.keys() - {"pooler"}
        and not key.endswith(_UNUSED)
    ]
    if unfit:
        raise ValueError(f"its config.json does not fit its weights, such as {min(unfit)}")
    return model


def _square_processor(own: Any) -> Any:
    side = int(own.max_num_patches**0.5) * own.patch_size
    kept = {key: getattr(own, key) for key in ("image_mean", "image_std", "resample")}
    return transformers.SiglipImageProcessor(size={"height": side, "width": side}, **kept)
