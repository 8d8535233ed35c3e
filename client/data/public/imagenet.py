"""ImageNet-1k from its usual folders, with names in place of WordNet's ids."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from fedprompt.client.data.dataset import Dataset
from fedprompt.client.data.folders import read_folders
from fedprompt.common.errors import InputError
from fedprompt.common.settings.data import DataSettings


def read_imagenet(root: Path | None) -> Dataset:
    """The published test images have no labels, so `val/` is the test part, as in the papers."""
    if root is None:
        raise InputError("ImageNet needs a licence to download. Give public:imagenet:FOLDER.")
    if not (root / "train").is_dir() or not any((root / "val").glob("*/")):
        raise InputError(f"{root} needs train/ and val/, each with a folder for each class.")
    # Its layout is known, so nothing is to be inferred from it.
    layout = DataSettings(label_column="folder:2", keep_all_images=True)
    found, names = read_folders(root, layout), _names()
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


def _names() -> dict[str, str]:
    """open_clip's, but WordNet's own where two classes would share one."""
    from open_clip import IMAGENET_CLASSNAMES
    from timm.data import ImageNetInfo

    info, uses = ImageNetInfo(), Counter(IMAGENET_CLASSNAMES)
    return {
        synset: name if uses[name] == 1 else info.label_name_to_description(synset)
        for synset, name in zip(info.label_names(), IMAGENET_CLASSNAMES, strict=True)
    }
