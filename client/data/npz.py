"""`.npz` files as MedMNIST has them: `train_images`, `train_labels`, likewise `val` and `test`."""

import zipfile
import zlib
from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedprompt.client.data.dataset import Dataset, Sample, UnreadableImageError
from fedprompt.client.data.images.pixels import size_problem, to_rgb
from fedprompt.client.data.labels import SeveralLabelsError, with_findings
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
        """(images, height, width) or (images, height, width, channels), from 0 to 255."""
        images = self._array(f"{prefix}_images")
        has_channels = images.ndim == 4 and images.shape[-1] in (1, 3, 4)
        is_shaped = (images.ndim == 3 or has_channels) and 0 not in images.shape[1:]
        if images.dtype != np.uint8 or not is_shaped:
            raise InputError(
                f"{prefix}_images in {self.path} is {images.dtype} of shape {images.shape}. "
                "It must be uint8, of shape (images, height, width) or (images, height, width, 3)."
            )
        if problem := size_problem(images.shape[2], images.shape[1]):
            raise InputError(f"Cannot use an image of {prefix}_images in {self.path}: {problem}.")
        return images[..., 0] if has_channels and images.shape[-1] == 1 else images

    def labels(self, prefix: str) -> list[int]:
        labels, count = self._array(f"{prefix}_labels"), len(self.images(prefix))
        if self.has_findings(prefix):
            raise SeveralLabelsError(f"{prefix}_labels in {self.path} has several labels an image.")
        if labels.shape not in ((count,), (count, 1)):
            raise InputError(
                f"{prefix}_labels in {self.path} has the shape {labels.shape}. It needs one label "
                f"for each of the {count} images."
            )
        if labels.dtype.kind not in "biuf" or not ((labels >= 0) & (labels % 1 == 0)).all():
            raise InputError(f"{prefix}_labels in {self.path} must be whole numbers from 0.")
        return [int(label) for label in labels.reshape(-1)]

    def has_findings(self, prefix: str) -> bool:
        shape = self._array(f"{prefix}_labels").shape
        return len(shape) == 2 and shape[0] == len(self.images(prefix)) and shape[1] > 1

    def findings(self, prefix: str, count: int) -> NDArray[Any]:
        """(images, findings): 1 for present, 0 for absent and -1 for not known."""
        labels = self._array(f"{prefix}_labels")
        if (
            labels.shape != (len(self.images(prefix)), count)
            or not np.isin(labels, (-1, 0, 1)).all()
        ):
            raise InputError(
                f"{prefix}_labels in {self.path} must hold 0, 1 or -1 for each image and each of "
                f"the {count} findings."
            )
        return labels

    def prefixes(self) -> list[str]:
        return [prefix for prefix in _PARTS if f"{prefix}_images" in self.arrays] or ["train"]

    def open(self, name: str) -> Image.Image:
        prefix, _, index = name.partition("/")
        if not index.isdecimal() or int(index) >= len(images := self.images(prefix)):
            raise UnreadableImageError(name, f"{self.path} does not have it")
        return to_rgb(Image.fromarray(images[int(index)]))

    def _array(self, name: str) -> NDArray[Any]:
        if name not in self.arrays:
            found = ", ".join(self.arrays) or "nothing"
            raise InputError(f"{self.path} has no array {name!r}. It holds: {found}.")
        return self.arrays[name]


def read_npz(path: Path, classes: Sequence[str], multi_label: bool = False) -> Dataset:
    """Labels are numbers: the file's `class_names` name them, or else `classes`, in order."""
    source = Npz(path)
    if "class_names" in source.arrays:
        classes = [
            name.decode(errors="replace") if isinstance(name, bytes) else str(name)
            for name in source.arrays["class_names"].reshape(-1).tolist()
        ]
    notes = []
    if not classes:
        notes.append(
            f"{path.name} has no class names, so the text tower sees only numbers. "
            "Name the classes in label order with `classes`."
        )
    if multi_label and source.has_findings(source.prefixes()[0]):
        return _with_findings(source, classes, notes)
    labels = {prefix: source.labels(prefix) for prefix in source.prefixes()}
    used = sorted({label for part in labels.values() for label in part})
    if not used:
        raise InputError(f"No images in {path}.")
    names = dict(enumerate(classes))
    if not names or list(classes) == list(map(str, used)):
        names = {label: str(label) for label in used}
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


def _with_findings(source: Npz, classes: Sequence[str], notes: list[str]) -> Dataset:
    width = source.arrays[f"{source.prefixes()[0]}_labels"].shape[1]
    names = tuple(classes or map(str, range(width)))
    samples = [
        with_findings(
            Sample(source, f"{prefix}/{index}", part=_PARTS[prefix]),
            compress(names, row == 1),
            compress(names, row == -1),
        )
        for prefix in source.prefixes()
        for index, row in enumerate(source.findings(prefix, len(names)))
    ]
    return Dataset(names, samples, notes, multi_label=True, knows_other_findings=False)
