"""A backbone's weights, read as data and never as code, and the fingerprint made of them."""

import hashlib
import json
import pickle
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

SAFE = "model.safetensors"
_PATTERNS = (SAFE, "model-*-of-*.safetensors", "pytorch_model.bin", "pytorch_model-*-of-*.bin")
TOKENIZER_PROBE = "A Photo of Ünïcode, 12-3 nævus."


def weight_files(names: Collection[str]) -> list[str]:
    """One file, or its shards."""
    for pattern in _PATTERNS:
        if found := sorted(name for name in names if fnmatchcase(name, pattern)):
            return found
    raise ValueError(f"it has no {SAFE} or pytorch_model.bin")


def read_weights(folder: Path) -> dict[str, Tensor]:
    """The tensors of a transformers or timm folder, by name, on the processor."""
    weights: dict[str, Tensor] = {}
    for name in weight_files([path.name for path in folder.iterdir()]):
        try:
            if name.endswith(".safetensors"):
                weights |= safetensors.torch.load_file(folder / name)
            else:
                weights |= torch.load(folder / name, "cpu", weights_only=True)
            if not all(isinstance(value, Tensor) for value in weights.values()):
                raise TypeError(name)
        except (pickle.PickleError, SafetensorError, EOFError, RuntimeError, TypeError) as error:
            raise ValueError(
                f"{name} is cut short, is a pointer of git-lfs, or holds more than tensors"
            ) from error
    return weights


def write_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    apart = {k: v.clone(memory_format=torch.contiguous_format) for k, v in weights.items()}
    safetensors.torch.save_file(apart, path)


def hash_weights(description: Mapping[str, Any], weights: Mapping[str, Tensor]) -> str:
    """A digest that is equal exactly when two sites would compute the same features."""
    found = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name in sorted(weights):
        found.update(weights[name].detach().float().reshape(-1).numpy().data)
    return found.hexdigest()


def drop_keys(config: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {
        key: drop_keys(value, keys) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in keys
    }
