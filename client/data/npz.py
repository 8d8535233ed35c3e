"""`.npz` files as MedMNIST has them: `train_images`, `train_labels`, likewise `val` and `test`."""

import zipfile
import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedprompt.client.data.dataset import Dataset, Sample
from fedprompt.client.data.images.pixels import to_rgb
from fedprompt.common.errors import InputError, first_line
from fedprompt.common.wire.messages import Part

_PARTS: dict[str, Part] = {"train": "train", "val": "validation", "test": "test"}
_MOST_BYTES = 32 * 2**30


class Npz:
    """Its images are named `train/0`, `train/1` and so on."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def arrays(self) -> dict[str, NDArray[Any]]:
        try:
            with self.path.open("rb") as raw, np.lib.npyio.NpzFile(raw, allow_pickle=False) as file:
                if file.zip and sum(e.file_size for e in file.zip.infolist()) > _MOST_BYTES:
                    raise InputError(f"{self.path} unpacks to over {_MOST_BYTES >> 30} GB.")
                return {name: file[name] for name in file}
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"Cannot read {self.path} as .npz: {first_line(error)}.") from error

    def images(self, prefix: str) -> NDArray[np.uint8]:
        images = self._array(f"{prefix}_images")
        has_channels = images.ndim == 4 and images.shape[-1] in (1, 3, 4)
        is_shaped = (images.ndim == 3 or has_channels) and 0 not in images.shape[1:]
        if images.dtype != np.uint8 or not is_shaped:
            raise InputError(
                f"{prefix}_images in {self.path} is {images.dtype} of shape {images.shape}. "
                "It must be uint8, of shape (images, height, width) or (images, height, width, 3)."
            )
        return images[..., 0] if has_channels and images.shape[-1] == 1 else images

    def labels(self, prefix: str) -> list[int]:
        labels, count = self._array(f"{prefix}_labels"), len(self.images(prefix))
        if labels.shape not in ((count,), (count, 1)):
            raise InputError(
                f"{prefix}_labels in {self.path} has the shape {labels.shape}. It needs one label "
                f"for each of the {count} images; multi-label data is not supported."
            )
        if labels.dtype.kind not in "biuf" or not ((labels >= 0) & (labels % 1 == 0)).all():
            raise InputError(f"{prefix}_labels in {self.path} must be whole numbers from 0.")
        return [int(label) for label in labels.reshape(-1)]

    def prefixes(self) -> list[str]:
        return [prefix for prefix in _PARTS if f"{prefix}_images" in self.arrays] or ["train"]

    def open(self, name: str) -> Image.Image:
        prefix, _, index = name.partition("/")
        return to_rgb(Image.fromarray(self.images(prefix)[int(index)]))

    def _array(self, name: str) -> NDArray[Any]:
        if name not in self.arrays:
            found = ", ".join(self.arrays) or "nothing"
            raise InputError(f"{self.path} has no array {name!r}. It holds: {found}.")
        return self.arrays[name]


def read_npz(path: Path, classes: Sequence[str]) -> Dataset:
    """Labels are numbers: the file's `class_names` name them, or else `classes`, in order."""
    source = Npz(path)
    labels = {prefix: source.labels(prefix) for prefix in source.prefixes()}
    used = sorted({label for part in labels.values() for label in part})
    if not used:
        raise InputError(f"No images in {path}.")
    notes = []
    if "class_names" in source.arrays:
        classes = [
            name.decode(errors="replace") if isinstance(name, bytes) else str(name)
            for name in source.arrays["class_names"].reshape(-1).tolist()
        ]
    names = dict(enumerate(classes))
    if not names or list(classes) == list(map(str, used)):
        names = {label: str(label) for label in used}
    if not classes:
        notes.append(
            f"{path.name} has no class names, so the text tower sees only numbers. "
            "Name the classes in label order with `classes`."
        )
    if used[-1] not in names:
        raise InputError(
            f"{path} uses the label {used[-1]}, but {len(names)} classes are named, "
            "and labels count from 0."
        )
    samples = [
        Sample(source, f"{prefix}/{index}", names[label], _PARTS[prefix])
        for prefix, part in labels.items()
        for index, label in enumerate(part)
    ]
    return Dataset(tuple(names.values()), samples, notes)
