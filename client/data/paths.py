"""Splits, sites and patients that lie in the folders and names of the images' paths.

They are used where a setting or the folders' names say so. Otherwise a note gives the setting.
"""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from fedprompt.client.data.dataset import PART_NAMES, Dataset, Sample
from fedprompt.client.data.images.files import stem
from fedprompt.common.errors import InputError, listing
from fedprompt.common.language.names import fold_name, normalize_label
from fedprompt.common.settings.data import DataSettings, Place, place_in_path
from fedprompt.common.wire.messages import Part

PLAIN_WORDS = {"image", "images", "img", "imgs", "scan", "scans", "original", "originals", "raw"}
_WORD = re.compile(r"[^\W\d_]+|\d+")
_CAMEL = re.compile("(?<=[a-z])(?=[A-Z])")
_ROLES = {
    "patient": re.compile(r"(patient|pat|pt|subject|subj|sub|person|participant|case)\W?\w?\d.*"),
    "site": re.compile(r"(site|hospital|cent(er|re)|clinic|institution|client)(\W.+|\d+|[a-z])"),
    "fold": re.compile(r"(k?fold|cv|split)\W?\d+"),
}
# With fewer, they are an anonymiser's placeholders, and could not fill three parts anyway.
FEWEST_PATIENTS = 3
_MOST_PIECES = 5
_PATIENT_IN_NAME = re.compile(r"(?<![a-z])(?:patient|subject)[-_ ]?(\d+)", re.IGNORECASE)


def split_words(name: str) -> list[str]:
    return _WORD.findall(_CAMEL.sub(" ", name).casefold())


def value_at(name: str, place: Place) -> str:
    """The folder or the start of the name at `place`, or `""` if the path is too short."""
    *folders, base = name.split("/")
    kind, number = place
    if kind == "name":
        pieces = re.split(r"[_\-. ]+", stem(base))
        return "_".join(pieces[:number]) if number <= len(pieces) else ""
    return folders[number - (number > 0)] if abs(number) <= len(folders) else ""


def part_of(folder: str) -> Part | None:
    """The part that a folder names, as `test_set` does. `train_val` names none."""
    parts = {PART_NAMES[word] for word in split_words(folder) if word in PART_NAMES}
    return parts.pop() if len(parts) == 1 else None


def role_of(folders: Collection[str]) -> str | None:
    """What all the folders of one level stand for, where their names leave no doubt."""
    parts = set(map(part_of, folders))
    if "train" in parts and None not in parts and len(parts) > 1:
        return "split"
    fits = (r for r, form in _ROLES.items() if all(form.fullmatch(fold_name(f)) for f in folders))
    return next(fits, None) if folders else None


def folders_by_depth(names: Iterable[str]) -> dict[int, set[str]]:
    """The folders' names at each depth, from 1."""
    found: dict[int, set[str]] = {}
    for folder in {name.rpartition("/")[0] for name in names} - {""}:
        for depth, step in enumerate(folder.split("/"), 1):
            found.setdefault(depth, set()).add(step)
    return dict(sorted(found.items()))


def apply_path_structure(dataset: Dataset, settings: DataSettings) -> Dataset:
    """Takes parts and sites from the paths, and patients if `data.group_column` names a place.

    Other patients are left to `infer_patients`, since DICOM files may name them first.
    """
    samples, notes = dataset.samples, list(dataset.notes)
    levels = folders_by_depth(sample.name for sample in samples)
    roles = {role_of(folders): depth for depth, folders in reversed(levels.items())}

    def values(role: str, setting: str, is_given: bool) -> list[str]:
        place = place_in_path(setting)
        if not place and setting.lower() == "auto" and not is_given and role in roles:
            place = ("folder", roles[role])
            notes.append(
                f"The folders {_examples(levels[roles[role]])} are taken as the {role}s. "
                f"--set data.{role}_column=none ignores them."
            )
        return values_at([s.name for s in samples], place, f"{role}_column") if place else []

    if found := values("split", settings.split_column, any(s.part for s in samples)):
        require_held_out(found, settings)
        parts = {value: _part(value, settings) for value in sorted(set(found))}
        samples = [replace(s, part=parts[v]) for s, v in zip(samples, found, strict=True)]
    elif "fold" in roles and settings.split_column.lower() == "auto":
        notes.append(fold_note("folders", f"folder:{roles['fold']}", levels[roles["fold"]]))
    if settings.held_out and not any(sample.part for sample in samples):
        raise InputError("data.held_out needs data.split_column, which says where the folds are.")
    if found := values("site", settings.site_column, any(s.site for s in samples)):
        samples = [replace(s, site=v) for s, v in zip(samples, found, strict=True)]
    if place := place_in_path(settings.group_column):
        samples = _group_by(samples, place)
        notes.append(f"The paths name {_describe_patients(samples)}; each stays in one split.")
    return replace(dataset, samples=samples, notes=notes, is_export=True)


def infer_patients(samples: list[Sample]) -> tuple[list[Sample], list[str]]:
    """The samples with the patients that their paths suggest, and notes on the choice."""
    levels = folders_by_depth(sample.name for sample in samples)
    for depth, folders in levels.items():
        if role_of(folders) == "patient" and len(folders) >= FEWEST_PATIENTS:
            samples = _group_by(samples, ("folder", depth))
            return samples, [
                f"The folders name {_describe_patients(samples)}; each stays in one split. "
                "--set data.group_column=none ignores them."
            ]
    named = [_PATIENT_IN_NAME.search(sample.name.rpartition("/")[2]) for sample in samples]
    ids = [str(int(found[1])) for found in named if found]
    if len(ids) == len(samples) > len({*ids}) >= FEWEST_PATIENTS:
        samples = [replace(s, group=own) for s, own in zip(samples, ids, strict=True)]
        return samples, [
            f"The file names give {_describe_patients(samples)}; each stays in one split. "
            "--set data.group_column=none ignores them."
        ]
    unexplained: list[Place] = [("folder", d) for d, f in levels.items() if not role_of(f)]
    starts: list[Place] = [("name", count) for count in range(1, _MOST_PIECES + 1)]
    seen = [hint for place in unexplained if (hint := _suggest_patients(samples, place))][:3]
    seen += next(([hint] for place in starts if (hint := _suggest_patients(samples, place))), [])
    lead = "The data names no patients, so one patient's images may be both trained and tested on."
    return samples, [" ".join([lead, *seen])] if seen else []


def values_at(names: Sequence[str], place: Place, key: str) -> list[str]:
    found = [value_at(name, place) for name in names]
    if names and not any(found):
        raise InputError(f"data.{key} is {place[0]}:{place[1]}, which {names[0]} does not have.")
    return found


def fold_note(where: str, setting: str, folds: set[str]) -> str:
    return (
        f"The {where} ({_examples(folds)}) may be folds, which the splits ignore. --set "
        f"{shlex.quote(f'data.split_column={setting}')} --set "
        f"{shlex.quote(f'data.held_out={max(folds)}=test')} tests on that one."
    )


def require_held_out(values: Sequence[str], settings: DataSettings) -> None:
    known = set(map(normalize_label, set(values)))
    if absent := [name for name, _ in settings.held_out if normalize_label(name) not in known]:
        splits = _examples(set(values) - {""})
        raise InputError(f"data.held_out names {absent[0]!r}, but the splits are {splits}.")


def held_out_part(value: str, settings: DataSettings) -> Part | None:
    """`None` unless `data.held_out` is set. What it does not name is trained on."""
    for name, part in settings.held_out:
        if normalize_label(name) == normalize_label(value):
            return PART_NAMES[part]
    return (part_of(value) or "train") if settings.held_out else None


def _part(value: str, settings: DataSettings) -> Part | None:
    part = held_out_part(value, settings) or part_of(value)
    if value and not part:
        raise InputError(
            f"data.split_column gives the split {value!r}. If it is a fold, "
            f"--set {shlex.quote(f'data.held_out={value}=test')} tests on it."
        )
    return part if value else None


def _group_by(samples: Sequence[Sample], place: Place) -> list[Sample]:
    found = values_at([sample.name for sample in samples], place, "group_column")
    return [
        replace(s, group=normalize_label(value)) for s, value in zip(samples, found, strict=True)
    ]


def _suggest_patients(samples: Sequence[Sample], place: Place) -> str | None:
    """Patients are many, have several images each, and are not the classes over again."""
    found = [value_at(sample.name, place) for sample in samples]
    counts = Counter(filter(None, found))
    if len(counts) < FEWEST_PATIENTS or 2 * counts.total() < len(found):
        return None
    if 4 * len(counts) > 3 * counts.total():
        return None
    kinds = {(value, s.label) for value, s in zip(found, samples, strict=True) if value}
    if len(kinds) == len({label for _, label in kinds}):
        return None
    if place[0] == "name":
        # Numbers that begin anew in every folder repeat too, but as whole names.
        longer = {value_at(sample.name, ("name", place[1] + 1)) for sample in samples} - {""}
        if not longer or not all(any(map(str.isdigit, value)) for value in counts):
            return None
    what = "folders" if place[0] == "folder" else "file names that begin with"
    return (
        f"If the {what} {_examples(set(counts))} are patients, "
        f"--set data.group_column={place[0]}:{place[1]} keeps each in one split."
    )


def _describe_patients(samples: Sequence[Sample]) -> str:
    groups = {sample.group for sample in samples} - {""}
    return f"{len(groups)} patients ({_examples(groups)})"


def _examples(names: set[str]) -> str:
    return listing(sorted(names), 3)
