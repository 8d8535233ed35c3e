"""From a study's data to each simulated site's images, in memory or as a folder for each site."""

import csv
import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from fedprompt.client.data.cases import gather_cases
from fedprompt.client.data.checking import check_dataset, find_leaks
from fedprompt.client.data.cohort import SiteParts
from fedprompt.client.data.dataset import Dataset, Sample, files_of
from fedprompt.client.data.labels import match_labels
from fedprompt.client.data.loading import open_study_data
from fedprompt.client.data.site_cohort import Split
from fedprompt.client.data.splitting import drop_overlap, split_unit
from fedprompt.common.errors import InputError, listing
from fedprompt.common.settings.data import DataSettings, PartitionSettings
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import amend
from fedprompt.common.settings.study import Study
from fedprompt.common.wire.messages import PARTS
from fedprompt.simulation.partitioning.novel_classes import base_and_novel_settings, hold_out_novel
from fedprompt.simulation.partitioning.partition import partition
from fedprompt.simulation.partitioning.schemes import choose_scheme, require_fit_for_findings

_STAGING = ".partial"
# The settings that take some of a part's images, and move none to another part.
_CAPS = (
    *("shots", "imbalance", "image_share", "max_train_images", "max_evaluation_images"),
    *("max_class_train_images", "max_class_evaluation_images"),
)


@dataclass(frozen=True)
class Assignment:
    # The settings that follow from the data, such as the classes.
    settings: Values
    sites: dict[str, SiteParts]
    novel: SiteParts
    notes: list[str]
    # The training images of patients whom the data's own split holds out.
    left_out: list[Sample]


def assign_sites(study: Study, dataset: Dataset | None = None) -> Assignment:
    """Splits and partitions the study's data. `dataset` is from `load_data`, if already loaded."""
    dataset = dataset or load_data(study)
    if study.partition.split_anew or study.fold_count:
        dataset = replace(dataset, samples=[replace(s, part=None) for s in dataset.samples])
    # A given model is scored on all parts alike.
    kept, left_out = (dataset.samples, []) if study.given_model else drop_overlap(dataset.samples)
    dataset = replace(dataset, samples=gather_cases(kept, study.data.case_images))
    if dataset.multi_label:
        require_fit_for_findings(study.partition)
    trainable = (sample for sample in dataset.samples if sample.part in (None, "train"))
    present = Counter(name for sample in trainable for name in dataset.classes_of(sample))
    if len(present) < 2:
        found = f"only one class, {next(iter(present))!r}" if present else "no training images"
        found = "no findings to train on" if dataset.multi_label and not present else found
        raise InputError(f"{study.data.path} has {found}. A study needs at least two classes.")
    scheme, clients, notes = choose_scheme(dataset, study.partition)
    settings = {"partition.scheme": scheme, "partition.clients": clients}
    settings |= base_and_novel_settings(study, dataset.classes)
    study = amend(study, settings)
    # A study spells a class without the spaces that a folder's name may end in.
    base, novel = hold_out_novel(match_labels(dataset, study.all_classes, DataSettings()), study)
    sites = partition(base, study)
    assigned = [sample for parts in sites.values() for part in parts.values() for sample in part]
    notes += find_leaks(files_of(assigned), dataset.duplicates, left_out).notes()
    notes = dataset.notes + notes + _shortage_notes(study, base, sites)
    return Assignment(settings, sites, novel, notes, left_out)


def simulated_split(study: Study, dataset: Dataset) -> Split:
    """Each image with the part that it has in the study's simulation, before any cap."""
    usual = PartitionSettings()
    assigned = assign_sites(
        amend(study, {f"partition.{k}": getattr(usual, k) for k in _CAPS}), dataset
    )
    held = (*assigned.sites.values(), assigned.novel)
    parts = {s.name: part for each in held for part in PARTS for s in files_of(each[part])}
    names = {sample.name for sample in assigned.left_out}
    samples = [s for s in dataset.samples if s.name not in names]
    return Split([replace(s, part=parts.get(s.name, "train")) for s in samples], assigned.left_out)


def load_data(study: Study) -> Dataset:
    """Lists the study's data, and decodes every image once to check it."""
    return check_dataset(open_study_data(study), study.data)


def _shortage_notes(study: Study, dataset: Dataset, sites: dict[str, SiteParts]) -> list[str]:
    notes = []
    trained = {n for parts in sites.values() for s in parts["train"] for n in dataset.classes_of(s)}
    if untrained := [name for name in study.classes if name not in trained]:
        notes.append(f"No site has training images of: {listing(untrained)}.")
    if (shots := study.partition.shots) is not None:
        held = [Counter(sample.label for sample in parts["train"]) for parts in sites.values()]
        if short := [(n, name) for counts in held for name, n in counts.items() if n < shots]:
            names = list(dict.fromkeys(name for _, name in sorted(short)))
            notes.append(
                f"partition.shots asks for {shots} training images of a class, but a site has "
                f"fewer, down to {min(short)[0]}, of: {listing(names)}."
            )
    for part in () if study.fold_count else PARTS:
        if empty := [name for name, parts in sites.items() if not parts[part]]:
            notes.append(
                f"There are too few {part} images for these sites to get any: {listing(empty)}."
            )
    return notes


def export_sites(sites: Mapping[str, SiteParts], out: Path, if_missing: bool) -> list[str]:
    """Returns the sites written. Each holds PNG files under `train/`, `validation/` and `test/`.

    They lie in class folders. With several findings per image, or several images a case, they have
    rows in `labels.csv`, and such a case is a folder of the images that a model sees.
    Where a patient has several images, each file's name ends in a number for its patient.
    """
    every = [sample for parts in sites.values() for part in parts.values() for sample in part]
    findings = sorted({name for sample in every for name in sample.findings + sample.unknown})
    has_table = findings or any(sample.images for sample in every)
    for label in set() if has_table else {sample.label for sample in every}:
        if label.startswith(".") or "/" in label or "\\" in label:
            raise InputError(f"The class {label!r} cannot be the name of a folder.")
    numbers: dict[str, int] = {}
    for sample in every:
        numbers.setdefault(split_unit(sample), len(numbers) + 1)
    taken = [name for name in sites if any((out / name).glob("[!.]*"))]
    if taken and not if_missing:
        raise InputError(f"{out / taken[0]} is not empty. Choose another --out.")
    wanted = [name for name in sites if name not in taken]
    for name in wanted:
        # Staged inside the site's folder, which may be a mount point and so cannot be replaced.
        staging = out / name / _STAGING
        shutil.rmtree(staging, ignore_errors=True)
        rows: list[list[object]] = [["image", "split", *(findings or ["label"])]]
        for part, samples in sites[name].items():
            # Numbered in the order of their names, which the order of training follows from.
            for number, sample in enumerate(sorted(samples, key=lambda sample: sample.name)):
                patient = f"_patient{numbers[split_unit(sample)]}" * (len(numbers) < len(every))
                file = Path(part, "" if has_table else sample.label, f"{number:07}{patient}")
                file = file if sample.images else file.with_suffix(".png")
                for index, image in enumerate(sample.images or [sample]):
                    path = staging / file / f"{index:03}.png" if sample.images else staging / file
                    path.parent.mkdir(parents=True, exist_ok=True)
                    image.decode().save(path)
                cells = (-1 if f in sample.unknown else int(f in sample.findings) for f in findings)
                rows.append([file.as_posix(), part, *(cells if findings else [sample.label])])
        if has_table:
            with (staging / "labels.csv").open("w", encoding="utf-8", newline="") as table:
                csv.writer(table).writerows(rows)
        for entry in list(staging.iterdir()):
            entry.rename(out / name / entry.name)
        staging.rmdir()
    return wanted
