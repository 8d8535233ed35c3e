"""The check that `check`, `site` and `simulate` all run before anything is trained."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedprompt.client.data import masks
from fedprompt.client.data.dataset import Dataset, Sample, Skipped, in_threads
from fedprompt.client.data.images.summary import ImageSummary, summarize_image
from fedprompt.client.data.paths import FEWEST_PATIENTS, infer_patients
from fedprompt.client.data.tables.cells import placeholder_ids
from fedprompt.common.errors import InputError, listing
from fedprompt.common.observer import Advanced
from fedprompt.common.settings.data import DataSettings

_Seen = list[tuple[Sample, ImageSummary]]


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


def check_dataset(
    dataset: Dataset, settings: DataSettings, advanced: Advanced | None = None
) -> Dataset:
    """The data without its bad images. A few get a note, and too many raise `InputError`."""
    dataset = decode_dataset(dataset, settings, advanced)
    if problem := why_unusable(dataset, settings):
        raise InputError(" ".join([problem, *(n for n in dataset.notes if "set " in n)]))
    others = [entry for entry in dataset.skipped if not entry.is_no_case]
    if not (worst_first := sorted(others, key=lambda entry: not entry.is_fault)):
        return dataset
    note = f"Left out {len(worst_first)} files or rows: {_describe_skipped(worst_first, 5)}."
    return replace(dataset, notes=[*dataset.notes, note])


def decode_dataset(
    dataset: Dataset, settings: DataSettings, advanced: Advanced | None = None
) -> Dataset:
    """Decodes every image once, and keeps only a digest of it."""
    seen, skipped, notes = [], list(dataset.skipped), list(dataset.notes)
    summaries = zip(dataset.samples, in_threads(summarize_image, dataset.samples), strict=True)
    for done, (sample, found) in enumerate(summaries, 1):
        if advanced:
            advanced(done, len(dataset.samples))
        if isinstance(found, Skipped):
            skipped.append(found)
        else:
            seen.append((replace(sample, content=found.content), found))
    if dataset.is_export and not settings.keep_all_images:
        aside = _find_non_scans(seen)
        skipped += [Skipped.no_case(name, reason) for name, reason in aside.items()]
        seen = [each for each in seen if each[0].name not in aside]
    if no_cases := [entry for entry in skipped if entry.is_no_case]:
        notes.append(
            f"{len(no_cases)} images are no cases, and are left out: "
            f"{_describe_skipped(no_cases, 2)}. --set data.keep_all_images=true takes them back in."
        )
    notes += _tone_notes(seen, settings)
    good = [sample for sample, _ in seen]
    if settings.group_column.lower() == "auto" and not any(sample.group for sample in good):
        good, more = _with_dicom_patients(seen, dataset.is_export)
        notes += more
        if dataset.is_export and not any(sample.group for sample in good):
            good, more = infer_patients(good)
            notes += more
    digests = np.frombuffer(b"".join(found.digest for _, found in seen), "V16")
    _, kinds, counts = np.unique(digests, return_inverse=True, return_counts=True)
    copies = defaultdict(list)
    for index in np.flatnonzero(counts[kinds] > 1):
        copies[kinds[index]].append(good[index].name)
    duplicates = list(copies.values())
    # A folder of masks beside the classes' folders is no class.
    emptied = {sample.label for sample in dataset.samples} - {sample.label for sample in good}
    classes = (c for c in dataset.classes if not (c in emptied and masks.is_mask_name(c)))
    return replace(
        dataset,
        classes=tuple(classes),
        samples=good,
        notes=notes,
        skipped=skipped,
        duplicates=duplicates,
    )


def _find_non_scans(seen: _Seen) -> dict[str, str]:
    aside = masks.find_by_content(seen)
    aside |= {sample.name: found.why_no_scan for sample, found in seen if found.why_no_scan}
    # Where there is nothing else, they are what the study is about.
    return aside if len(aside) < len(seen) else {}


def _tone_notes(seen: _Seen, settings: DataSettings) -> list[str]:
    notes = []
    for tone, words in (("blank", "all one colour"), ("faint", "nearly blank or saturated")):
        if names := [sample.name for sample, found in seen if found.tone == tone]:
            advice = "Look at them with `check --preview DIR`."
            if settings.window:
                advice = "Check data.window."
            elif any(found.is_dicom and found.tone == tone for _, found in seen):
                advice += " The study's data.window = [CENTRE, WIDTH] replaces the files' own."
            notes.append(f"{len(names)} images are {words}: {listing(names, 3)}. {advice}")
    return notes


def _with_dicom_patients(seen: _Seen, is_export: bool) -> tuple[list[Sample], list[str]]:
    patients = [found.patient for _, found in seen]
    count = len(set(patients) - {""})
    if count < FEWEST_PATIENTS:
        note = f"The DICOM files have only {count} patient ids, so splits ignore them."
        return [sample for sample, _ in seen], [note] if count else []
    blank = placeholder_ids(patients) if is_export else set()
    notes = [f"The DICOM files name {count - len(blank)} patients; each stays in one split."]
    if blank:
        notes.append(
            f"The Patient ID {listing(sorted(blank))} is taken for not known, so those images are "
            "split one by one. --set data.group_column=folder:N takes the patient from the path."
        )
    return [replace(s, group="" if f.patient in blank else f.patient) for s, f in seen], notes


def why_unusable(dataset: Dataset, settings: DataSettings) -> str | None:
    """Why decoded data is too damaged to train on, if it is."""
    faults = [entry for entry in dataset.skipped if entry.is_fault]
    total = len(dataset.samples) + len(faults)
    if dataset.samples and len(faults) <= settings.max_skipped_share * total:
        return None
    if not faults:
        return f"No images are left to train on: {_describe_skipped(dataset.skipped, 3)}."
    return (
        f"{len(faults)} of {total} images cannot be read or have no usable label, and "
        f"data.max_skipped_share is {settings.max_skipped_share:g}: {_describe_skipped(faults, 3)}."
    )


def find_leaks(samples: Sequence[Sample], duplicates: list[list[str]]) -> Leaks:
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


def _describe_skipped(skipped: Sequence[Skipped], most: int) -> str:
    return listing([f"{entry.file} ({entry.reason})" for entry in skipped], most)
