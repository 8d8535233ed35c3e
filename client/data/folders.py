"""Class folders, with or without folders for splits, sites or patients around them."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from fedprompt.client.data import masks, paths
from fedprompt.client.data.dataset import PART_NAMES, Dataset, Sample, Skipped
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.data.images.files import KINDS, is_image, suffix, visible_files
from fedprompt.client.data.tables.cells import is_not_known
from fedprompt.common.errors import InputError, listing
from fedprompt.common.language.names import fold_name, match_class
from fedprompt.common.settings.data import DataSettings, Place, place_in_path

_FEWEST_IDS = 10
_NUMBERED_CLASS = re.compile(
    r"n\d{8}|(c|k|cls|class|label|category|kind|(sub)?type|finding|pattern|species"
    r"|grade|stage|score|level|group|cluster)\W?\d+"
)
# They may hold anything, and are taken for images where a class has nothing else.
_ARRAY_SUFFIXES = (".npy", ".npz", ".mat", ".h5", ".hdf5", ".raw", ".pt")


def read_folders(root: Path, settings: DataSettings, known: Collection[str] = ()) -> Dataset:
    """Lists the images below `root`, each labelled with the name of its class folder.

    `known` are the labels that the study or an alias names.
    """
    names, others = [], []
    for name in visible_files(root):
        if is_image(root / name):
            names.append(name)
        else:
            others.append(name)
    if not names:
        raise InputError(f"No images in {root}. Put {KINDS} files into a folder for each class.")
    aside = {} if settings.keep_all_images else masks.find_by_name(names)
    names = [name for name in names if name not in aside]
    # "train" may be a class, as in CIFAR-100: only a folder that holds class folders is a part.
    tops = {name.partition("/")[0] for name in names if name.count("/") > 1}
    parts = {top: PART_NAMES[fold_name(top)] for top in tops if fold_name(top) in PART_NAMES}
    if parts and "train" not in parts.values():
        raise InputError(f"{root} has {listing(sorted(parts))}, but no images under train/.")

    inside = [name for name in names if not parts or name.partition("/")[0] in parts]
    place, notes = place_in_path(settings.label_column), list[str]()
    if not place:
        place, notes = _class_level(inside, 2 if parts else 1, settings)
        _refuse_patient_folders(root, inside, place, bool(parts), known)
    source, samples = Files(root, settings), []
    skipped = [Skipped.no_case(name, reason) for name, reason in aside.items()]
    where = "the class folders" + (f" of {listing(sorted(parts))}" if parts else "")
    classes: dict[str, str] = {}
    for name in names:
        part, label = parts.get(name.partition("/")[0]), paths.value_at(name, place)
        if not label or (parts and not part):
            skipped.append(Skipped(name, f"it lies outside {where}", is_fault=False))
        else:
            samples.append(Sample(source, name, classes.setdefault(fold_name(label), label), part))
    tables = [n for n in others if "/" not in n and n.lower().endswith((".csv", ".tsv", ".xlsx"))]
    hint = f"If the labels are in {tables[0]}, give that file as the data." if tables else ""
    if classes.keys() <= PART_NAMES.keys() or paths.role_of(classes.values()) == "split":
        advice = hint or "Give each class a folder, or give a label table as the data."
        raise InputError(f"The images in {root} have no classes. {advice}")
    for name in others:
        label = paths.value_at(name, place) if suffix(name) in _ARRAY_SUFFIXES else ""
        is_lost = bool(label) and fold_name(label) not in classes and not masks.is_mask_name(label)
        reason = f"it is not a {KINDS} image"
        skipped.append(Skipped(name, reason, is_lost, classes=(label,) if is_lost else ()))
    notes += [f"The folders' names are taken as the classes. {hint}"] if hint else []
    return Dataset(tuple(classes[key] for key in sorted(classes)), samples, notes, skipped)


def _class_level(names: list[str], first: int, settings: DataSettings) -> tuple[Place, list[str]]:
    """The first level, from `first` on, that does not plainly stand for something else."""
    levels, depth, notes = paths.folders_by_depth(names), first, []
    taken = map(place_in_path, (settings.group_column, settings.site_column, settings.split_column))
    given = {place[1] for place in taken if place and place[0] == "folder"}
    while depth + 1 in levels and (
        depth in given
        or paths.role_of(levels[depth])
        or paths.PLAIN_WORDS.issuperset(map(fold_name, levels[depth]))
        or (len(levels[depth]) == 1 and _holds_class_folders(levels, depth + 1))
    ):
        depth += 1
    classes = listing(sorted(levels.get(depth, ())), 3)
    if depth > first:
        notes.append(
            f"The classes are the folders {classes}. --set data.label_column=folder:{first} takes "
            "the folders above them as the classes instead."
        )
    elif (role := paths.role_of(levels.get(depth, ()))) and role != "split":
        notes.append(
            f"The classes {classes} are named like {role}s. If so, give a label table as the data."
        )
    if len(numbered := levels.get(depth, ())) > 2 * _FEWEST_IDS and all(
        map(str.isdecimal, numbered)
    ):
        notes.append(
            f"The {len(numbered)} folders {classes} are taken as the classes. If they are "
            "patients, give a label table as the data."
        )
    if unsure := sorted(filter(is_not_known, levels.get(depth, ()))):
        notes.append(
            f"The folder {unsure[0]} is taken for a class. If it holds images whose class is not "
            'known, leave it out of the study\'s `classes`, with data.unknown_labels = "skip".'
        )
    if shared := _shared_below(names, depth):
        notes.append(
            f"The folders {classes} are taken as the classes, but several hold folders of the same "
            f"names: {listing(shared, 3)}. If these are the classes, --set "
            f"data.label_column=folder:{depth + 1} says so. Then data.site_column=folder:{depth} "
            f"takes the upper ones for sites, or data.group_column=folder:{depth} for patients."
        )
    return ("folder", depth), notes


def _refuse_patient_folders(
    root: Path, names: list[str], place: Place, has_parts: bool, known: Collection[str]
) -> None:
    """A class recurs in the parts or is named by the study, and a patient does neither."""
    found = {(name.partition("/")[0], paths.value_at(name, place)) for name in names}
    counts = Counter(folder for _, folder in found if folder)
    if has_parts and 2 * sum(count > 1 for count in counts.values()) > len(counts):
        return
    if _are_ids(counts) and not any(match_class(folder, known) for folder in counts):
        raise InputError(
            f"The {len(counts)} folders {listing(sorted(counts), 3)} in {root} are named like "
            "patients, not like classes. Give a label table as the data: a row may name a folder. "
            f"If they are the classes, --set data.label_column=folder:{place[1]} says so."
        )


def _are_ids(folders: Collection[str]) -> bool:
    """Many names that differ in their numbers, such as TCGA_CS_4941, but not 001.airplane."""
    if paths.role_of(folders) == "patient":
        return len(folders) >= paths.FEWEST_PATIENTS
    ids = [
        f for f in folders if re.search(r"\d", f) and not _NUMBERED_CLASS.fullmatch(fold_name(f))
    ]
    if len(ids) < max(_FEWEST_IDS, 0.9 * len(folders)):
        return False
    if all(name.isdecimal() for name in ids):  # Classes are numbered with few gaps.
        return max(map(int, ids)) > 2 * len(ids)
    plain = (name for name in ids if not re.fullmatch(r"[\da-f-]{8,}", name))
    words = {word for name in plain for word in re.findall(r"[^\W\d_]{3,}", name)}
    return 4 * sum(not word.isupper() for word in words) < len(ids)


def _holds_class_folders(levels: dict[int, set[str]], depth: int) -> bool:
    return depth + 1 in levels and paths.role_of(levels[depth]) in ("split", "site", "fold")


def _shared_below(names: list[str], depth: int) -> list[str]:
    folders = {name.rpartition("/")[0] for name in names}
    pairs = {tuple(folder.split("/")[depth - 1 : depth + 1]) for folder in folders}
    counts = Counter(pair[1] for pair in pairs if len(pair) == 2)
    shared = sorted(name for name, count in counts.items() if count > 1)
    is_usual = len(counts) > 1 and 2 * len(shared) >= len(counts)
    return shared if is_usual and not paths.role_of(counts) else []
