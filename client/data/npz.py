"""`.npz` files as MedMNIST has them: `train_images`, `train_labels`, likewise `val` and `test`."""

import zipfile
import zlib
from collections.abc import Collection, Sequence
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
from fedprompt.common.errors import InputError, first_line, listing
from fedprompt.common.language.names import normalize_label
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
            raise SeveralLabelsError(
                f"{prefix}_labels in {self.path} has several labels for each image."
            )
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

    def names(self) -> list[str]:
        return [f"{p}/{index}" for p in self.prefixes() for index in range(len(self.images(p)))]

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


def read_npz(
    path: Path, classes: Sequence[str], multi_label: bool = False, aliased: Collection[str] = ()
) -> Dataset:
    """Labels are numbers, which the file's `class_names` name.

    Without those, a number stands for itself if `classes` has numbers or it is among the `aliased`
    labels. Only otherwise does it count through `classes`, and a note says so.
    """
    source = Npz(path)
    has_findings = multi_label and source.has_findings(source.prefixes()[0])
    labels = {} if has_findings else {prefix: source.labels(prefix) for prefix in source.prefixes()}
    if has_findings:
        used = list(range(source.arrays[f"{source.prefixes()[0]}_labels"].shape[1]))
    elif not (used := sorted({label for part in labels.values() for label in part})):
        raise InputError(f"No images in {path}.")
    names, notes = _name_labels(source, used, classes, aliased)
    if has_findings:
        return _with_findings(source, tuple(names.values()), notes)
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


def _name_labels(
    source: Npz, used: list[int], classes: Sequence[str], aliased: Collection[str]
) -> tuple[dict[int, str], list[str]]:
    """The name of each number, and notes on the choice."""
    if "class_names" in source.arrays:
        stored = source.arrays["class_names"].reshape(-1).tolist()
        texts = (n.decode(errors="replace") if isinstance(n, bytes) else str(n) for n in stored)
        return dict(enumerate(texts)), []
    numbers, lacks = {label: str(label) for label in used}, f"{source.path.name} has no class names"
    keys = list(map(normalize_label, classes))
    is_aliased = not {*map(normalize_label, aliased)}.isdisjoint(numbers.values())
    if is_aliased or any(key.isdecimal() and key != str(n) for n, key in enumerate(keys)):
        return numbers, []
    if not classes:
        return numbers, [
            f"{lacks}, so the text tower sees only numbers. Name the classes in label order with "
            "`classes`."
        ]
    if all(key.isdecimal() for key in keys):
        return dict(enumerate(classes)), []
    order = listing([f"{number} is {name!r}" for number, name in enumerate(classes)], 12)
    return dict(enumerate(classes)), [
        f"{lacks}, so its labels are taken in the order of the study's classes: {order}. If that "
        "order is wrong, so is every score. Then add a `class_names` array, or use --set "
        "data.aliases=0=NAME,1=NAME to name each number."
    ]


def _with_findings(source: Npz, names: tuple[str, ...], notes: list[str]) -> Dataset:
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
