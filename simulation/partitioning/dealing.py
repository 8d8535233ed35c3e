"""From a study's data to each simulated site's images."""

from collections import Counter
from dataclasses import dataclass, replace

from fedprompt.client.data.checking import checked, leaks
from fedprompt.client.data.cohort import SiteParts
from fedprompt.client.data.dataset import Dataset
from fedprompt.client.data.labels import matched
from fedprompt.client.data.loading import open_dataset
from fedprompt.common.errors import InputError, listing
from fedprompt.common.settings.data import DataSettings
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import amend
from fedprompt.common.settings.study import Study
from fedprompt.common.wire.messages import PARTS
from fedprompt.simulation.partitioning.findings import require_fit_for_findings
from fedprompt.simulation.partitioning.novel_classes import apart, divided
from fedprompt.simulation.partitioning.partition import partition
from fedprompt.simulation.partitioning.schemes import settle


@dataclass(frozen=True)
class Deal:
    # What dealing has filled in of the study, such as its classes.
    settings: Values
    sites: dict[str, SiteParts]
    novel: SiteParts
    notes: list[str]


def deal(study: Study, dataset: Dataset | None = None) -> Deal:
    """`dataset` is from `checked_data`, where that has been called already."""
    dataset = dataset or checked_data(study)
    if study.partition.split_anew:
        dataset = replace(dataset, samples=[replace(s, part=None) for s in dataset.samples])
    if dataset.multi_label:
        require_fit_for_findings(study.partition)
    trainable = (sample for sample in dataset.samples if sample.part in (None, "train"))
    present = Counter(name for sample in trainable for name in dataset.classes_of(sample))
    if len(present) < 2:
        found = f"only one class, {next(iter(present))!r}" if present else "no training images"
        found = "no findings to train on" if dataset.multi_label and not present else found
        raise InputError(f"{study.data.path} has {found}. A study needs at least two classes.")
    scheme, clients, notes = settle(dataset, study.partition)
    settings = {"partition.scheme": scheme, "partition.clients": clients}
    settings |= divided(study, dataset.classes)
    study = amend(study, settings)
    # A study spells a class without the spaces that a folder's name may end in.
    base, novel = apart(matched(dataset, study.all_classes, DataSettings()), study)
    sites = partition(base, study)
    dealt = [sample for parts in sites.values() for part in parts.values() for sample in part]
    notes += leaks(dealt, dataset.duplicates).notes()
    return Deal(settings, sites, novel, dataset.notes + notes + _gaps(study, base, sites))


def checked_data(study: Study) -> Dataset:
    listed = open_dataset(study.data.path, study.all_classes, study.data, study.is_multi_label)
    return checked(listed, study.data)


def _gaps(study: Study, dataset: Dataset, sites: dict[str, SiteParts]) -> list[str]:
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
    for part in PARTS:
        if empty := [name for name, parts in sites.items() if not parts[part]]:
            notes.append(
                f"There are too few {part} images for these sites to get any: {listing(empty)}."
            )
    return notes
