"""The check that `check`, `site` and `simulate` all run before anything is trained."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedprompt.client.data import masks
from fedprompt.client.data.case_finding import (
    Found,
    Seen,
    find_scans,
    name_cases,
    require_named_cases,
)
from fedprompt.client.data.cases import count_cases
from fedprompt.client.data.dataset import Dataset, Sample, Skipped, in_threads
from fedprompt.client.data.images.summary import ImageSummary, summarize_image
from fedprompt.client.data.paths import FEWEST_PATIENTS, infer_patients
from fedprompt.client.data.patients import join_copies, separate_sites
from fedprompt.client.data.series_kinds import choose_series
from fedprompt.client.data.tables.cells import placeholder_ids
from fedprompt.common.errors import InputError, listing
from fedprompt.common.language.names import label_key, normalize_label
from fedprompt.common.observer import Advanced
from fedprompt.common.settings.data import DataSettings

_Summarize = Callable[[Sample], ImageSummary | Skipped]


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
    left_out: list[str]  # the training images of held-out patients

    def notes(self) -> list[str]:
        kinds = {
            " in different splits": [d for d in self.duplicates if len(d.splits) > 1],
            " under different labels": [d for d in self.duplicates if len(d.labels) > 1],
            "": [d for d in self.duplicates if len(d.splits) == len(d.labels) == 1],
        }
        notes = [
            f"{len(found)} images have exact duplicates{where}: "
            f"{listing([' = '.join(d.files[:3]) for d in found], 3)}."
            for where, found in kinds.items()
            if found
        ]
        if self.left_out:
            notes.append(
                f"{len(self.left_out)} training images are left out, since their patient, or a "
                "copy of them, is also among the validation or test images: "
                f"{listing(self.left_out, 3)}."
            )
        if twice := [
            g for g, parts in self.straddling.items() if {"validation", "test"} <= {*parts}
        ]:
            notes.append(
                f"{len(twice)} patients or lesions have both validation and test images, so the "
                f"calibration will look better than it is: {listing(twice, 3)}."
            )
        return notes


def check_dataset(
    dataset: Dataset,
    settings: DataSettings,
    advanced: Advanced | None = None,
    summarize: _Summarize = summarize_image,
) -> Dataset:
    """The data without its bad images. A few get a note, and too many raise `InputError`."""
    dataset = decode_dataset(dataset, settings, advanced, summarize)
    if problem := why_unusable(dataset, settings):
        raise InputError(" ".join([problem, *(n for n in dataset.notes if "set " in n)]))
    return replace(dataset, notes=dataset.notes + skipped_notes(dataset.skipped))


def skipped_notes(skipped: Sequence[Skipped]) -> list[str]:
    """A note on what is left out, but for the images that are no cases, which have their own."""
    others = sorted((e for e in skipped if not e.is_no_case), key=lambda entry: not entry.is_fault)
    note = f"Left out {len(others)} files or rows: {_describe_skipped(others, 5)}."
    return [note] if others else []


def screen_images(
    dataset: Dataset,
    settings: DataSettings,
    advanced: Advanced | None = None,
    summarize: _Summarize = summarize_image,
) -> Found:
    """Decodes every image once: the usable ones with their summaries, all else, and notes."""
    seen, skipped, notes = [], list(dataset.skipped), list(dataset.notes)
    summaries = zip(dataset.samples, in_threads(summarize, dataset.samples), strict=True)
    for done, (sample, found) in enumerate(summaries, 1):
        if advanced:
            advanced(done, len(dataset.samples))
        if isinstance(found, Skipped):
            skipped.append(replace(found, classes=dataset.classes_of(sample) * found.is_fault))
        else:
            seen.append((replace(sample, content=found.content), found))
    aside = _find_non_scans(seen) if dataset.is_export and not settings.keep_all_images else {}
    if len(aside) < len(seen):
        for sample, _ in seen:
            if reason := aside.get(sample.name):
                own = tuple(c for c in dataset.classes_of(sample) if not masks.is_mask_name(c))
                skipped.append(replace(Skipped.no_case(sample.name, reason), classes=own))
        seen = [each for each in seen if each[0].name not in aside]
    elif aside:
        kept = [Skipped.no_case(*each) for each in aside.items()]
        notes.append(
            f"None of the {len(kept)} images is an ordinary scan. They are used, since there is "
            f"nothing else: {_describe_skipped(kept, 2)}."
        )
    if no_cases := [entry for entry in skipped if entry.is_no_case]:
        notes.append(
            f"{len(no_cases)} images are not ordinary scans, and are left out: "
            f"{_describe_skipped(no_cases, 2)}. --set data.keep_all_images=true takes them back "
            "in."
        )
    return Found(seen, skipped, notes)


def find_cases(
    found: Found, settings: DataSettings, is_export: bool, patient_notes: list[str]
) -> tuple[Found, str | None]:
    """Gives each file its patient, volume and case. Also says what the user must choose first."""
    samples, notes = _with_patients(found.seen, settings, is_export)
    patient_notes += notes
    require_named_cases(samples, settings)
    seen = [(sample, summary) for sample, (_, summary) in zip(samples, found.seen, strict=True)]
    question = None
    if any(sample.case or summary.header or summary.scan for sample, summary in seen) or (
        settings.case == "patient"
    ):
        found, question = choose_series(replace(found, seen=seen), settings)
        found = name_cases(find_scans(found, settings), settings)
        # A case is never split, so it stands in for a patient who is not known.
        seen = [
            (replace(s, group=s.case) if s.case and not s.group else s, f) for s, f in found.seen
        ]
    plain = [each for each in seen if not each[0].scan or len(each[0].scan.files) == 1]
    notes = found.notes + _tone_notes(plain, settings) + _content_notes(seen, settings)
    return Found(seen, found.skipped, notes), question


def decode_dataset(
    dataset: Dataset,
    settings: DataSettings,
    advanced: Advanced | None = None,
    summarize: _Summarize = summarize_image,
) -> Dataset:
    """Decodes every file once, keeps only a digest of it, and settles patients and cases."""
    patient_notes: list[str] = []
    screened = screen_images(dataset, settings, advanced, summarize)
    found, question = find_cases(screened, settings, dataset.is_export, patient_notes)
    seen = found.seen
    good, site_notes = separate_sites([sample for sample, _ in seen])
    equal = _equal_digests([summary.digest for _, summary in seen])
    duplicates = [
        [good[index].name for index in indices]
        for indices in equal
        # Slices of one volume, and the empty ones of all volumes, are often alike.
        if not good[indices[0]].scan
        or (seen[indices[0]][1].tone == "plain" and len({good[i].scan for i in indices}) > 1)
    ]
    good = join_copies(good, [*_copies(good, seen, equal), *_cases_of_several_ids(good)])
    # A folder of masks beside the classes' folders is no class.
    emptied = {sample.label for sample in dataset.samples} - {sample.label for sample in good}
    classes = (c for c in dataset.classes if not (c in emptied and masks.is_mask_name(c)))
    return replace(
        dataset,
        classes=tuple(classes),
        samples=good,
        notes=found.notes + patient_notes + site_notes + _case_notes(good, settings),
        skipped=found.skipped,
        duplicates=duplicates,
        question=question,
    )


def _with_patients(
    seen: Seen, settings: DataSettings, is_export: bool
) -> tuple[list[Sample], list[str]]:
    """Where no column names them: by DICOM's Patient ID, by the paths, or else by a table's row."""
    samples, notes = [sample for sample, _ in seen], list[str]()
    if settings.group_column.lower() == "auto" and not any(sample.group for sample in samples):
        samples, notes = _with_dicom_patients(seen, is_export, settings.case == "patient")
        if is_export and not any(sample.group for sample in samples):
            samples, more = infer_patients(samples)
            notes += (
                more if any(s.group for s in samples) or not all(s.case for s in samples) else []
            )
    return [
        replace(s, group=normalize_label(s.case)) if s.case and not s.group else s for s in samples
    ], notes


def _cases_of_several_ids(samples: Sequence[Sample]) -> list[list[Sample]]:
    members = defaultdict(list)
    for sample in samples:
        if sample.case:
            members[sample.case].append(sample)
    return [files for files in members.values() if len({file.group for file in files}) > 1]


def _case_notes(samples: Sequence[Sample], settings: DataSettings) -> list[str]:
    if not (cases := {sample.case for sample in samples} - {""}):
        return []
    note = (
        f"{len(cases)} cases are volumes, slides or sets of images: {listing(sorted(cases), 3)}. "
        f"Each has one label and gets one prediction, from at most {settings.case_images} of its "
        "images (data.case_images)."
    )
    if any(sample.scan and sample.scan.kind == "slide" for sample in samples):
        note += f" A slide's images are tiles of tissue, {settings.tile_microns:g} microns wide."
    return [note]


def _equal_digests(digests: list[bytes]) -> list[list[int]]:
    """The positions of each digest that occurs several times."""
    packed = np.frombuffer(b"".join(digests), "V16")
    _, kinds, counts = np.unique(packed, return_inverse=True, return_counts=True)
    copies = defaultdict(list)
    for index in np.flatnonzero(counts[kinds] > 1).tolist():
        copies[kinds[index]].append(index)
    return list(copies.values())


def _copies(samples: list[Sample], seen: Seen, equal: list[list[int]]) -> Iterator[list[Sample]]:
    """The sets of images that are of one patient, since they have the same pixels."""
    if any(found.is_dicom for _, found in seen):  # Two files may show them in different windows.
        equal = equal + _equal_digests([found.content for _, found in seen])
    for indices in equal:
        # Anyone may have a blank image, so it is no reason to doubt the data's ids.
        same = [samples[i] for i in indices if seen[i][1].tone != "blank" or not samples[i].group]
        if len(same) > 1:
            yield same


def _find_non_scans(seen: Seen) -> dict[str, str]:
    by_header = {sample.name: found.why_no_scan for sample, found in seen if found.why_no_scan}
    return masks.find_by_content(seen) | by_header


def _content_notes(seen: Seen, settings: DataSettings) -> list[str]:
    notes = []
    if names := [sample.name for sample, found in seen if found.has_more_frames]:
        notes.append(
            f"{len(names)} files have several pages or frames, and only the first page"
            f"{', or the middle frame of a DICOM file,' * (not settings.case)} is used: "
            f"{listing(names, 3)}. Save channels as one RGB picture, and a volume as NIfTI."
        )
    if not settings.window and any(
        s.scan and f.header and f.header.modality == "CT" for s, f in seen
    ):
        notes.append(
            "A CT volume is shown from air to bone, whatever window its files state. For one "
            "tissue, have the study set a window, such as data.window = [40, 400]."
        )
    if names := [sample.name for sample, found in seen if found.has_burned_in_text]:
        notes.append(
            f"{len(names)} DICOM files have Burned In Annotation: their pixels can show a name, "
            f"and the model sees that text: {listing(names, 3)}."
        )
    return notes


def _tone_notes(seen: Seen, settings: DataSettings) -> list[str]:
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


def _with_dicom_patients(
    seen: Seen, is_export: bool, is_asked: bool
) -> tuple[list[Sample], list[str]]:
    patients = [normalize_label(found.patient) for _, found in seen]
    count = len(set(patients) - {""})
    if count < (1 if is_asked else FEWEST_PATIENTS):
        note = f"The DICOM files have only {count} patient ids, so splits ignore them."
        return [sample for sample, _ in seen], [note] if count else []
    blank = placeholder_ids(patients) if is_export else set()
    notes = [f"The DICOM files name {count - len(blank)} patients; each stays in one split."]
    if blank:
        notes.append(
            f"The Patient ID {listing(sorted(blank))} is taken for not known, so those images are "
            "split one by one. --set data.group_column=folder:N takes the patient from the path."
        )
    pairs = zip(seen, patients, strict=True)
    return [replace(s, group="" if own in blank else own) for (s, _), own in pairs], notes


def why_unusable(dataset: Dataset, settings: DataSettings) -> str | None:
    """Why decoded data is too damaged to train on, if it is."""
    faults = [entry for entry in dataset.skipped if entry.is_fault]
    if dataset.question:
        return dataset.question
    lost, what = sum(entry.files for entry in faults), "images"
    total = len(dataset.samples) + lost
    # A case that is missing has no files to count.
    cases = count_cases(dataset.samples)
    lost_cases = sum(entry.is_case for entry in faults)
    if lost_cases * total > lost * (cases + lost_cases):
        lost, total, what = lost_cases, cases + lost_cases, "cases"
    if dataset.samples and lost <= settings.max_skipped_share * total:
        return _why_class_is_lost(dataset)
    if not faults:
        return f"No images are left to train on: {_describe_skipped(dataset.skipped, 3)}."
    return (
        f"{lost} of {total} {what} cannot be read or have no usable label, and "
        f"data.max_skipped_share is {settings.max_skipped_share:g}: {_describe_skipped(faults, 3)}."
    ) + (f" {why}" if dataset.samples and (why := _why_class_is_lost(dataset, 0)) else "")


def _why_class_is_lost(dataset: Dataset, examples: int = 3) -> str | None:
    kept = set(map(label_key, {name for s in dataset.samples for name in dataset.classes_of(s)}))
    lost = sorted({n for e in dataset.skipped for n in e.classes if label_key(n) not in kept})
    if not lost:
        return None
    entries = [entry for entry in dataset.skipped if not {*lost}.isdisjoint(entry.classes)]
    files = f": {_describe_skipped(entries, examples)}" if examples else ""
    return (
        f"No usable image is left of the class {listing([repr(name) for name in lost])}{files}. "
        "Replace those files, or take the class out of the data."
    )


def find_leaks(
    samples: Sequence[Sample], duplicates: list[list[str]], left_out: Sequence[Sample] = ()
) -> Leaks:
    """What lies on both sides of a split. `left_out` are the images that `drop_overlap` took."""
    samples = [*left_out, *samples]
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
    on_both_sides = {group: sorted(parts) for group, parts in sorted(straddling.items())}
    return Leaks(found, on_both_sides, [sample.name for sample in left_out])


def _describe_skipped(skipped: Sequence[Skipped], most: int) -> str:
    return listing([f"{entry.file} ({entry.reason})" for entry in skipped], most)
