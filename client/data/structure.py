"""Splits, sites and patients that lie in the images' paths.

They are used where a setting or the folders' names say so. Otherwise a note gives the setting.
"""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fedprompt.client.data import paths
from fedprompt.client.data.dataset import PART_NAMES, Dataset, Sample
from fedprompt.common.errors import InputError, listing
from fedprompt.common.language.names import identity
from fedprompt.common.settings.data import DataSettings, Place, place_in_path
from fedprompt.common.wire.messages import Part

# With fewer, they are an anonymiser's placeholders, and could not fill three parts anyway.
FEWEST_PATIENTS = 3
_MOST_PIECES = 5
_PATIENT_IN_NAME = re.compile(r"(?<![a-z])(?:patient|subject)[-_ ]?(\d+)", re.IGNORECASE)


def with_structure(dataset: Dataset, settings: DataSettings) -> Dataset:
    """Patients that no setting asks for wait for `with_patients`: DICOM files may name them."""
    samples, notes = dataset.samples, list(dataset.notes)
    levels = paths.levels(sample.name for sample in samples)
    roles = {paths.role_of(folders): depth for depth, folders in reversed(levels.items())}

    def values(role: str, setting: str, is_given: bool) -> list[str]:
        place = place_in_path(setting)
        if not place and setting.lower() == "auto" and not is_given and role in roles:
            place = ("folder", roles[role])
            notes.append(
                f"The folders {_some(levels[roles[role]])} are taken as the {role}s. "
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
        samples = _grouped(samples, place)
        notes.append(f"The paths name {_patients(samples)}; each stays in one split.")
    return replace(dataset, samples=samples, notes=notes, is_export=True)


def with_patients(samples: list[Sample]) -> tuple[list[Sample], list[str]]:
    """For images that nothing else gives a patient."""
    levels = paths.levels(sample.name for sample in samples)
    for depth, folders in levels.items():
        if paths.role_of(folders) == "patient" and len(folders) >= FEWEST_PATIENTS:
            samples = _grouped(samples, ("folder", depth))
            return samples, [
                f"The folders name {_patients(samples)}; each stays in one split. "
                "--set data.group_column=none ignores them."
            ]
    named = [_PATIENT_IN_NAME.search(sample.name.rpartition("/")[2]) for sample in samples]
    ids = [str(int(found[1])) for found in named if found]
    if len(ids) == len(samples) > len({*ids}) >= FEWEST_PATIENTS:
        samples = [replace(s, group=own) for s, own in zip(samples, ids, strict=True)]
        return samples, [
            f"The file names give {_patients(samples)}; each stays in one split. "
            "--set data.group_column=none ignores them."
        ]
    unexplained: list[Place] = [("folder", d) for d, f in levels.items() if not paths.role_of(f)]
    starts: list[Place] = [("name", count) for count in range(1, _MOST_PIECES + 1)]
    seen = [hint for place in unexplained if (hint := _hint(samples, place))][:3]
    seen += next(([hint] for place in starts if (hint := _hint(samples, place))), [])
    lead = "No patient is known, so one may be both trained and tested on."
    return samples, [" ".join([lead, *seen])] if seen else []


def values_at(names: Sequence[str], place: Place, key: str) -> list[str]:
    found = [paths.at(name, place) for name in names]
    if names and not any(found):
        raise InputError(f"data.{key} is {place[0]}:{place[1]}, which {names[0]} does not have.")
    return found


def fold_note(where: str, setting: str, folds: set[str]) -> str:
    return (
        f"The {where} ({_some(folds)}) may be folds, which the splits ignore. --set "
        f"{shlex.quote(f'data.split_column={setting}')} --set "
        f"{shlex.quote(f'data.held_out={max(folds)}=test')} tests on that one."
    )


def require_held_out(values: Sequence[str], settings: DataSettings) -> None:
    known = set(map(identity, set(values)))
    if absent := [name for name, _ in settings.held_out if identity(name) not in known]:
        raise InputError(
            f"data.held_out names {absent[0]!r}, but the splits are {_some(set(values) - {''})}."
        )


def held_out_part(value: str, settings: DataSettings) -> Part | None:
    """`None` unless `data.held_out` is set. What it does not name is trained on."""
    for name, part in settings.held_out:
        if identity(name) == identity(value):
            return PART_NAMES[part]
    return (paths.part_of(value) or "train") if settings.held_out else None


def _part(value: str, settings: DataSettings) -> Part | None:
    part = held_out_part(value, settings) or paths.part_of(value)
    if value and not part:
        raise InputError(
            f"data.split_column gives the split {value!r}. If it is a fold, "
            f"--set {shlex.quote(f'data.held_out={value}=test')} tests on it."
        )
    return part if value else None


def _grouped(samples: Sequence[Sample], place: Place) -> list[Sample]:
    found = values_at([sample.name for sample in samples], place, "group_column")
    return [replace(s, group=identity(value)) for s, value in zip(samples, found, strict=True)]


def _hint(samples: Sequence[Sample], place: Place) -> str | None:
    """Patients are many, have several images each, and are not the classes over again."""
    found = [paths.at(sample.name, place) for sample in samples]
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
        longer = {paths.at(sample.name, ("name", place[1] + 1)) for sample in samples} - {""}
        if not longer or not all(any(map(str.isdigit, value)) for value in counts):
            return None
    what = "folders" if place[0] == "folder" else "file names that begin with"
    return (
        f"If the {what} {_some(set(counts))} are patients, "
        f"--set data.group_column={place[0]}:{place[1]} keeps each in one split."
    )


def _patients(samples: Sequence[Sample]) -> str:
    groups = {sample.group for sample in samples} - {""}
    return f"{len(groups)} patients ({_some(groups)})"


def _some(names: set[str]) -> str:
    return listing(sorted(names), 3)
