"""Class folders, with or without `train/`, `val/` and `test/` above them."""

from pathlib import Path

from fedprompt.client.data.dataset import PART_NAMES, Dataset, Sample, Skipped
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.data.images.files import KINDS, is_image, visible_files
from fedprompt.common.errors import InputError, listing
from fedprompt.common.language.names import folded
from fedprompt.common.settings.data import Window


def read_folders(root: Path, window: Window | None) -> Dataset:
    names, others = [], []
    for name in visible_files(root):
        if is_image(root / name):
            names.append(name)
        else:
            others.append(name)
    if not names:
        raise InputError(f"No images in {root}. Put {KINDS} files into a folder for each class.")
    # "train" may be a class, as in CIFAR-100: only a folder that holds class folders is a part.
    tops = {name.partition("/")[0] for name in names if name.count("/") > 1}
    parts = {top: PART_NAMES[folded(top)] for top in tops if folded(top) in PART_NAMES}
    if parts and "train" not in parts.values():
        raise InputError(f"{root} has {listing(sorted(parts))}, but no images under train/.")

    source, samples, skipped = Files(root, window), [], []
    where = "the class folders" + (f" of {listing(sorted(parts))}" if parts else "")
    classes: dict[str, str] = {}
    for name in names:
        steps = name.split("/")
        part = parts.get(steps[0])
        below = steps[1:] if part else steps
        if len(below) < 2 or (parts and not part):
            skipped.append(Skipped(name, f"it lies outside {where}", is_fault=False))
        else:
            label = classes.setdefault(folded(below[0]), below[0])
            samples.append(Sample(source, name, label, part))
    tables = [n for n in others if "/" not in n and n.lower().endswith((".csv", ".tsv", ".xlsx"))]
    hint = f"If the labels are in {tables[0]}, give that file as the data." if tables else ""
    if classes.keys() <= PART_NAMES.keys():
        advice = hint or "Give each class a folder, or give a label table as the data."
        raise InputError(f"The images in {root} have no classes. {advice}")
    skipped += [Skipped(name, f"it is not a {KINDS} image", is_fault=False) for name in others]
    notes = [f"The folders' names are taken as the classes. {hint}"] if hint else []
    return Dataset(tuple(classes[key] for key in sorted(classes)), samples, notes, skipped)
