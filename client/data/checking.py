"""The check that `check`, `site` and `simulate` all run before anything is trained."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedprompt.client.data.dataset import Dataset, Sample, Skipped, UnreadableImageError, in_threads
from fedprompt.common.errors import InputError, listing
from fedprompt.common.language.names import identity
from fedprompt.common.settings.data import DataSettings

# With fewer, they are an anonymiser's placeholders, and could not fill three parts anyway.
_FEWEST_PATIENTS = 3


@dataclass(frozen=True)
class Duplicates:
    """Images with the same pixels."""

    files: list[str]
    labels: list[str]
    splits: list[str]


@dataclass(frozen=True)
class Leaks:
    duplicates: list[Duplicates]  # those across splits or labels come first
    straddling: dict[str, list[str]]  # the groups that lie in several splits

    def notes(self) -> list[str]:
        kinds = {
            " in different splits, which flatters the scores": [
                d for d in self.duplicates if len(d.splits) > 1
            ],
            " under different labels": [d for d in self.duplicates if len(d.labels) > 1],
            "": [d for d in self.duplicates if len(d.splits) == len(d.labels) == 1],
        }
        notes = [
            f"{len(found)} images have exact duplicates{where}: "
            f"{listing([' = '.join(d.files[:3]) for d in found], 3)}."
            for where, found in kinds.items()
            if found
        ]
        if self.straddling:
            notes.append(
                f"The data's own split puts {len(self.straddling)} patients or lesions on both "
                f"sides, which flatters the scores: {listing(list(self.straddling), 3)}."
            )
        return notes


def checked(dataset: Dataset, settings: DataSettings) -> Dataset:
    """Without its bad images, of which a few are named in the notes and many stop the run."""
    dataset = decoded(dataset, settings)
    if problem := refusal(dataset, settings):
        raise InputError(problem)
    if not dataset.skipped:
        return dataset
    worst_first = sorted(dataset.skipped, key=lambda entry: not entry.is_fault)
    note = f"Left out {len(worst_first)} files or rows: {_listed(worst_first, 5)}."
    return replace(dataset, notes=[*dataset.notes, note])


def decoded(dataset: Dataset, settings: DataSettings) -> Dataset:
    """Decodes every image once, and keeps only a digest of it."""
    good, patients, blank, skipped, digests = [], [], [], list(dataset.skipped), bytearray()
    for sample, found in zip(dataset.samples, in_threads(_look, dataset.samples), strict=True):
        if isinstance(found, Skipped):
            skipped.append(found)
        else:
            good.append(sample)
            digests += found[0]
            patients.append(found[1])
            if found[2]:
                blank.append(sample.name)
    notes = list(dataset.notes)
    if blank:
        advice = " Check data.window." if settings.window else ""
        notes.append(f"{len(blank)} images are all one colour: {listing(blank, 3)}.{advice}")
    count = len(set(patients) - {""})
    if count and settings.group_column.lower() == "auto" and not any(s.group for s in good):
        if count >= _FEWEST_PATIENTS:
            good = [replace(s, group=patient) for s, patient in zip(good, patients, strict=True)]
            notes.append(f"The DICOM files name {count} patients; each stays in one split.")
        else:
            notes.append(f"The DICOM files have only {count} patient ids, so splits ignore them.")
    _, kinds, counts = np.unique(
        np.frombuffer(digests, "V16"), return_inverse=True, return_counts=True
    )
    duplicates = defaultdict(list)
    for index in np.flatnonzero(counts[kinds] > 1):
        duplicates[kinds[index]].append(good[index].name)
    return Dataset(dataset.classes, good, notes, skipped, list(duplicates.values()))


def refusal(dataset: Dataset, settings: DataSettings) -> str | None:
    """Why decoded data is too damaged to train on, if it is."""
    faults = [entry for entry in dataset.skipped if entry.is_fault]
    total = len(dataset.samples) + len(faults)
    if dataset.samples and len(faults) <= settings.max_skipped_share * total:
        return None
    return (
        f"{len(faults)} of {total} images cannot be read or have no usable label, and "
        f"data.max_skipped_share is {settings.max_skipped_share:g}: {_listed(faults, 3)}."
    )


def leaks(samples: Sequence[Sample], duplicates: list[list[str]]) -> Leaks:
    """What would let a model see its test images, among samples that have been split."""
    wanted = {name for names in duplicates for name in names}
    named = {sample.name: sample for sample in samples if sample.name in wanted}
    found = []
    for names in duplicates:
        if len(copies := [named[name] for name in names if name in named]) > 1:
            labels, parts = {s.label for s in copies}, {str(s.part) for s in copies}
            found.append(Duplicates([s.name for s in copies], sorted(labels), sorted(parts)))
    found.sort(key=lambda d: len(d.labels) == len(d.splits) == 1)
    last = {sample.group: sample.part for sample in samples if sample.group}
    straddling: dict[str, set[str]] = defaultdict(set)
    for sample in samples:
        if sample.group and sample.part != last[sample.group]:
            straddling[sample.group] |= {str(sample.part), str(last[sample.group])}
    return Leaks(found, {group: sorted(parts) for group, parts in sorted(straddling.items())})


def _look(sample: Sample) -> tuple[bytes, str, bool] | Skipped:
    """The image's digest, its patient, and whether it is blank."""
    try:
        image = sample.decode()
    except UnreadableImageError as error:
        return Skipped(sample.name, error.reason)
    digest = hashlib.sha256(str(image.size).encode())
    digest.update(image.tobytes())
    is_blank = image.getcolors(1) is not None
    return digest.digest()[:16], identity(str(image.info.get("patient", ""))), is_blank


def _listed(skipped: Sequence[Skipped], most: int) -> str:
    return listing([f"{entry.file} ({entry.reason})" for entry in skipped], most)
