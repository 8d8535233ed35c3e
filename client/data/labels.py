"""An image's label or findings, matched to a study's classes by name and never by order."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fedprompt.client.data.dataset import Dataset, Sample, Skipped
from fedprompt.common.errors import InputError, listing, suggestion
from fedprompt.common.language.names import fold_name, match_class, normalize_label
from fedprompt.common.settings.data import DataSettings

MULTI_LABEL_ADVICE = 'For several findings an image, have the study set task = "multi-label".'
_NONE = ("no finding", "no findings", "nofinding", "no abnormality", "none", "nothing", "nil")


class SeveralLabelsError(InputError):
    """Data with several findings an image was read for one class an image."""

    def __init__(self, seen: str, otherwise: str = "") -> None:
        super().__init__(f"{seen} {MULTI_LABEL_ADVICE} {otherwise}".strip())


def means_none(label: str) -> bool:
    return normalize_label(label) in _NONE


def with_findings(sample: Sample, present: Iterable[str], unknown: Iterable[str] = ()) -> Sample:
    """The label becomes a text of both, such as `edema|mass|?hernia`, or `none`."""
    findings = tuple(sorted(set(present)))
    open_ones = tuple(sorted(set(unknown) - set(findings)))
    label = "|".join([*findings, *(f"?{name}" for name in open_ones)]) or "none"
    return replace(sample, label=label, findings=findings, unknown=open_ones)


def parse_findings(sample: Sample, names: Iterable[str]) -> Sample:
    """Restores the findings from a label that `with_findings` made of some of `names`."""
    known = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    text = "" if sample.label == "none" else sample.label
    found = re.findall(rf"(?:^|\|)(\?)??({known})(?=\||$)", text)
    present = [name for mark, name in found if not mark]
    return with_findings(sample, present, [name for mark, name in found if mark])


def as_findings(dataset: Dataset) -> Dataset:
    """Data of one class an image, in which that class is the image's only finding."""
    classes = tuple(name for name in dataset.classes if not means_none(name))
    samples = [with_findings(s, [] if means_none(s.label) else [s.label]) for s in dataset.samples]
    return replace(dataset, classes=classes, samples=samples, multi_label=True)


class UnknownClassError(InputError):
    """The data has a class that the study does not."""


def match_labels(dataset: Dataset, classes: Sequence[str], settings: DataSettings) -> Dataset:
    """The data under the names of `classes`, or else of its own labels after `data.aliases`."""
    if not classes and not settings.aliases:
        return dataset
    aliases = {normalize_label(label): name for label, name in settings.aliases}
    meant = {label: aliases.get(normalize_label(label), label) for label in dataset.classes}
    classes = classes or list({fold_name(name): name for name in meant.values()}.values())
    used = sorted(dataset.classes if dataset.multi_label else {s.label for s in dataset.samples})
    names = {label: match_class(meant[label], classes) for label in used}
    unknown = [label for label in used if names[label] is None]
    if unknown and (settings.unknown_labels == "error" or unknown == used):
        label = unknown[0]
        alias = f" (an alias of {meant[label]!r})" if meant[label] != label else ""
        raise UnknownClassError(
            f"The data has the class {label!r}{alias}, which is not among the study's classes."
            f"{suggestion(meant[label], classes)} Map it with data.aliases, or have the study "
            "set data.unknown_labels=skip."
        )
    renamed = [f"{a!r} is {b!r}" for a, b in names.items() if b and fold_name(a) != fold_name(b)]
    notes = dataset.notes + ([f"Labels: {listing(renamed, 12)}."] if renamed else [])
    samples = dataset.samples
    if settings.aliases:
        own = (
            tuple(normalize_label(n) for n in dataset.classes_of(s) if names[n]) for s in samples
        )
        samples = [replace(s, own_labels=each) for s, each in zip(samples, own, strict=True)]
    dataset = replace(dataset, classes=tuple(classes), samples=samples, notes=notes)
    return (
        _rename_findings(dataset, names) if dataset.multi_label else _rename_classes(dataset, names)
    )


def _rename_findings(dataset: Dataset, names: dict[str, str | None]) -> Dataset:
    """An image stays when one of its findings is not the study's."""
    notes = list(dataset.notes)
    if others := [label for label, name in names.items() if name is None]:
        notes.append(f"The study does not ask for these findings: {listing(others, 12)}.")
    unasked = [name for name in dataset.classes if name not in names.values()]
    if unasked := [] if dataset.knows_other_findings else unasked:
        notes.append(f"These findings have no column, and are not known: {listing(unasked, 12)}.")
    samples = [
        with_findings(
            sample,
            filter(None, map(names.get, sample.findings)),
            [*filter(None, map(names.get, sample.unknown)), *unasked],
        )
        for sample in dataset.samples
    ]
    return replace(dataset, samples=samples, notes=notes)


def _rename_classes(dataset: Dataset, names: dict[str, str | None]) -> Dataset:
    samples, skipped = [], list(dataset.skipped)
    for sample in dataset.samples:
        if name := names[sample.label]:
            samples.append(sample if name == sample.label else replace(sample, label=name))
        else:
            reason = f"the study has no class {sample.label!r}"
            skipped.append(Skipped(sample.name, reason, is_fault=False))
    return replace(dataset, samples=samples, skipped=skipped)
