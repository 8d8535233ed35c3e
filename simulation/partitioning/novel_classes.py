"""Holds `partition.novel_classes` back from a simulation's sites."""

from dataclasses import replace

from fedprompt.client.data.cohort import SiteParts
from fedprompt.client.data.dataset import Dataset
from fedprompt.client.data.splitting import hash_fraction, split_samples
from fedprompt.common.errors import InputError
from fedprompt.common.language.names import match_class, suggest_class
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import amend
from fedprompt.common.settings.study import Study
from fedprompt.common.wire.messages import PARTS

_KEY = "partition.novel_classes"


def base_and_novel_settings(study: Study, classes: tuple[str, ...]) -> Values:
    """The settings that name the base and the novel ones of `classes`."""
    given = study.partition.novel_classes
    if given == "half":
        given = classes[(len(classes) + 1) // 2 :]
    meant = {name: match_class(name, classes) for name in given}
    if unknown := [name for name in given if meant[name] is None]:
        raise InputError(
            f"{_KEY} names {unknown[0]!r}, which is none of the classes."
            + suggest_class(unknown[0], classes)
        )
    base = tuple(name for name in classes if name not in meant.values())
    novel = tuple(name for name in classes if name not in base)
    if study.partition.novel_classes and min(len(base), len(novel)) < 2:
        raise InputError(
            f"{_KEY} leaves {len(base)} base and {len(novel)} novel classes. Each side needs two."
        )
    return {"classes": base, _KEY: novel}


def resolve_novel_classes(study: Study, values: Values) -> Values:
    """A resumed run's `values`, with the base and novel classes spelled out as they are stored."""
    if not study.partition.novel_classes:
        return values
    given = amend(study, values)
    novel = study.partition.novel_classes
    if given.partition.novel_classes == "half" and "classes" not in values:
        return values | base_and_novel_settings(given, study.all_classes)
    return values | base_and_novel_settings(given, amend(given, {_KEY: novel}).all_classes)


def hold_out_novel(dataset: Dataset, study: Study) -> tuple[Dataset, SiteParts]:
    """The base classes' data, and the novel classes' images to score."""
    if not study.partition.novel_classes:
        return dataset, {part: [] for part in PARTS}
    base = set(study.classes)
    others = [sample for sample in dataset.samples if sample.label not in base]
    held = {sample.label for sample in others}
    if empty := [name for name in study.all_classes if name not in base | held]:
        raise InputError(
            f"The novel class {empty[0]!r} has no images.{suggest_class(empty[0], base | held)}"
        )
    by_class: dict[tuple[str, str], int] = {}
    novel: SiteParts = {part: [] for part in PARTS}
    cap = study.partition.max_class_evaluation_images
    for sample in sorted(
        split_samples(others, study.data, study.split_seed),
        key=lambda sample: hash_fraction(study.split_seed, sample.name),
    ):
        part = sample.part or "train"
        by_class[part, sample.label] = count = by_class.get((part, sample.label), 0) + 1
        if part != "train" and count <= (cap or count):
            novel[part].append(sample)
    if not novel["test"]:
        raise InputError("The novel classes have too few images to hold any out for testing.")
    samples = [sample for sample in dataset.samples if sample.label in base]
    return replace(dataset, classes=study.classes, samples=samples), novel
