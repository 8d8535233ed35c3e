"""Public sets by name. One is downloaded only if it is named without a folder."""

import gzip
import shutil
import sys
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from PIL import Image

from fedprompt.client.data.dataset import PART_NAMES, Dataset, Sample
from fedprompt.client.data.folders import read_folders
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.data.npz import read_npz
from fedprompt.client.data.public import medmnist
from fedprompt.client.model.store import home
from fedprompt.common.errors import InputError, first_line, suggestion
from fedprompt.common.language.names import fold_name
from fedprompt.common.settings.data import DataSettings

# torchvision's class, the folder that it makes, and its splits.
_TORCHVISION: dict[str, tuple[str, str, tuple[str, ...]]] = {
    "cifar10": ("CIFAR10", "cifar-10-batches-py", ("train", "test")),
    "cifar100": ("CIFAR100", "cifar-100-python", ("train", "test")),
    "fashion-mnist": ("FashionMNIST", "FashionMNIST", ("train", "test")),
    "caltech101": ("Caltech101", "caltech101", ("",)),
    "dtd": ("DTD", "dtd", ("train", "val", "test")),
    "fgvc-aircraft": ("FGVCAircraft", "fgvc-aircraft-2013b", ("train", "val", "test")),
    "flowers102": ("Flowers102", "flowers-102", ("train", "val", "test")),
    "food101": ("Food101", "food-101", ("train", "test")),
    "oxford-pets": ("OxfordIIITPet", "oxford-iiit-pet", ("trainval", "test")),
    "stanford-cars": ("StanfordCars", "stanford_cars", ("train", "test")),
    "sun397": ("SUN397", "SUN397", ("",)),
}
_WITHOUT_ADDRESS = ("stanford-cars", "sun397")
NAMES = (*_TORCHVISION, *medmnist.CLASSES, "imagenet")


@dataclass(frozen=True, eq=False)
class _Arrays:
    images: dict[str, NDArray[np.uint8]]

    def open(self, name: str) -> Image.Image:
        split, _, index = name.partition("/")
        return Image.fromarray(self.images[split][int(index)]).convert("RGB")


def known_name(typed: str) -> str | None:
    letters = list(filter(str.isalnum, typed.lower()))
    return next((name for name in NAMES if list(filter(str.isalnum, name)) == letters), None)


def read_public(typed: str, folder: Path | None, classes: Sequence[str] = ()) -> Dataset:
    """`classes` are the study's, if it has any."""
    if (name := known_name(typed)) is None:
        hint = suggestion(typed, NAMES) or " See docs/guides/data.md for all of them."
        raise InputError(f"Unknown public set {typed!r}.{hint}")
    if name == "imagenet":
        return _read_imagenet(folder)
    try:
        found = _read_or_download(name) if folder is None else _read(name, folder)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # torchvision has no error type of its own.
        if folder is not None:
            reason = first_line(error).partition(". You can use")[0]
            raise InputError(f"Cannot read {name} from {folder}: {reason}.") from error
        raise InputError(
            f"Cannot download {name}: {first_line(error).rstrip(':')}. If you have a copy, give "
            f"public:{name}:FOLDER."
        ) from error
    return _with_scene_names(found, classes) if name == "sun397" else found


def _read_or_download(name: str) -> Dataset:
    root = home() / "data"
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f".{name}.lock"), redirect_stdout(sys.stderr):
        if found := _read_if_complete(name, root):
            return found
        if name in _WITHOUT_ADDRESS:
            raise InputError(
                f"{name} is gone from its published address. Give public:{name}:FOLDER, where "
                f"FOLDER holds your copy of {_stored_name(name)}/."
            )
        _download(name, root)
        return _read(name, root)


def _stored_name(name: str) -> str:
    return f"{name}.npz" if name in medmnist.CLASSES else _TORCHVISION[name][1]


def _read_if_complete(name: str, root: Path) -> Dataset | None:
    """Earlier releases downloaded in place, so what is there may be a part of the set."""
    own = root / _stored_name(name)
    if name in medmnist.CLASSES:
        return _read(name, root) if zipfile.is_zipfile(own) else None
    # Caltech101 has no list of its images, but torchvision removes this file last.
    if not own.is_dir() or (own / "caltech-101.zip").exists():
        return None
    try:
        found = _read(name, root)
    except (MemoryError, PermissionError):
        raise
    except Exception:  # A missing or cut file fails in many ways.
        return None
    files = (root / sample.name for sample in found.samples if isinstance(sample.source, Files))
    has_every_class = {sample.label for sample in found.samples} >= set(found.classes)
    return found if has_every_class and all(file.is_file() for file in files) else None


def _download(name: str, root: Path) -> None:
    """The set appears in `root` in one step, and only then is an incomplete copy given up."""
    from torchvision import datasets

    own, staging = root / _stored_name(name), root / f".{name}.staging"
    if own.exists():
        print(f"{own} is incomplete. Downloading it again.")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        if name in medmnist.CLASSES:
            url = medmnist.URL.format(name)
            datasets.utils.download_url(url, staging, own.name, medmnist.MD5[name])
        else:
            getattr(datasets, _TORCHVISION[name][0])(staging, download=True)
        if own.is_dir():
            own.rename(staging / "incomplete")
        (staging / own.name).replace(own)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _with_scene_names(found: Dataset, classes: Sequence[str]) -> Dataset:
    """As CoOp has them: `church/indoor` is "indoor church", unless the study names the folder."""
    given = set(map(fold_name, classes))
    names = {
        path: path if fold_name(path) in given else " ".join(reversed(path.split("/")))
        for path in found.classes
    }
    samples = [replace(sample, label=names[sample.label]) for sample in found.samples]
    return Dataset(tuple(names.values()), samples)


def _read(name: str, root: Path) -> Dataset:
    if name in medmnist.CLASSES:
        # The order of its labels is published, and needs no note.
        return replace(read_npz(root / _stored_name(name), medmnist.CLASSES[name]), notes=[])

    from torchvision import datasets

    title, own_folder, splits = _TORCHVISION[name]
    kind = getattr(datasets, title)
    if name == "fashion-mnist":
        return _fashion_mnist(root, [text.replace("/", " or ") for text in kind.classes])
    if not (root / own_folder).is_dir():
        if root.name != own_folder or not root.is_dir():
            raise FileNotFoundError(f"it has no folder {own_folder}")
        root = root.parent
    if name.startswith("cifar"):
        sets = {split: kind(root, train=split == "train") for split in splits}
        arrays = {split: (found.data, found.targets) for split, found in sets.items()}
        return _from_arrays(arrays, sets["train"].classes)
    source, samples = Files(root), []
    for split in splits:
        found = kind(root, **({"split": split} if split else {}))
        classes = found.categories if name == "caltech101" else found.classes
        part = PART_NAMES.get(split.replace("trainval", "train"))
        samples += [
            Sample(source, Path(file).relative_to(root).as_posix(), classes[label], part)
            for file, label in _files(name, found)
        ]
    return Dataset(tuple(classes), sorted(samples, key=lambda sample: sample.name))


def _files(name: str, found: Any) -> Iterator[tuple[str | Path, int]]:
    """torchvision has no public way to list a set without decoding it."""
    if name == "caltech101":
        folder = Path(found.root, "101_ObjectCategories")
        for label, index in zip(found.y, found.index, strict=True):
            yield folder / found.categories[label] / f"image_{index:04}.jpg", label
    elif name == "stanford-cars":
        yield from found._samples
    else:
        files = found._images if name == "oxford-pets" else found._image_files
        yield from zip(files, found._labels, strict=True)


def _fashion_mnist(root: Path, classes: Sequence[str]) -> Dataset:
    """Read here, since torchvision would unpack the published files into the user's folder."""
    folder = next((f for f in (root / "FashionMNIST/raw", root / "raw") if f.is_dir()), root)

    def values(name: str, header: int) -> NDArray[np.uint8]:
        plain, packed = folder / name, folder / f"{name}.gz"
        content = plain.read_bytes() if plain.exists() else gzip.decompress(packed.read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    arrays = {
        split: (
            values(f"{prefix}-images-idx3-ubyte", 16).reshape(-1, 28, 28),
            values(f"{prefix}-labels-idx1-ubyte", 8).tolist(),
        )
        for split, prefix in (("train", "train"), ("test", "t10k"))
    }
    return _from_arrays(arrays, classes)


def _from_arrays(arrays: dict[str, tuple[Any, Any]], classes: Sequence[str]) -> Dataset:
    source = _Arrays({split: images for split, (images, _) in arrays.items()})
    samples = [
        Sample(source, f"{split}/{index}", classes[label], PART_NAMES[split])
        for split, (images, labels) in arrays.items()
        for index, label in zip(range(len(images)), labels, strict=True)
    ]
    return Dataset(tuple(classes), samples)


def _read_imagenet(root: Path | None) -> Dataset:
    """The published test images have no labels, so `val/` is the test part, as in the papers."""
    if root is None:
        raise InputError("ImageNet needs a licence to download. Give public:imagenet:FOLDER.")
    if not (root / "train").is_dir() or not any((root / "val").glob("*/")):
        raise InputError(f"{root} needs train/ and val/, each with a folder for each class.")
    # Its layout is known, so nothing is to be inferred from it.
    layout = DataSettings(label_column="folder:2", keep_all_images=True)
    found, names = read_folders(root, layout), _imagenet_names()
    samples = [
        replace(
            sample,
            label=names.get(sample.label, sample.label),
            part="test" if sample.part == "validation" else "train",
        )
        for sample in found.samples
        if sample.part != "test"
    ]
    classes = tuple(dict.fromkeys(sample.label for sample in samples))
    return replace(found, classes=classes, samples=samples)


def _imagenet_names() -> dict[str, str]:
    """open_clip's, but WordNet's own where two classes would share one."""
    from open_clip import IMAGENET_CLASSNAMES
    from timm.data import ImageNetInfo

    info, uses = ImageNetInfo(), Counter(IMAGENET_CLASSNAMES)
    return {
        synset: name if uses[name] == 1 else info.label_name_to_description(synset)
        for synset, name in zip(info.label_names(), IMAGENET_CLASSNAMES, strict=True)
    }
