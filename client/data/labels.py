"""An image's label or findings, matched to a study's classes by name and never by order."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fedprompt.client.data.dataset import Dataset, Sample, Skipped
from fedprompt.common.errors import InputError, listing
from fedprompt.common.language.names import (
    closest_class,
    fold_name,
    label_key,
    match_class,
    normalize_label,
    suggest_class,
)
from fedprompt.common.settings.data import DataSettings

MULTI_LABEL_ADVICE = (
    'If one image can have several findings, have the study set task = "multi-label".'
)
_MOST_LISTED = 50
_NONE = ("no finding", "no findings", "nofinding", "no abnormality", "none", "nothing", "nil")


class SeveralLabelsError(InputError):
    """Data with several findings per image was read for one class an image."""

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
    aliases = {label_key(label): name for label, name in settings.aliases}
    meant = {label: aliases.get(label_key(label), label) for label in dataset.classes}
    classes = classes or list({fold_name(name): name for name in meant.values()}.values())
    used = sorted(dataset.classes if dataset.multi_label else {s.label for s in dataset.samples})
    names = {label: match_class(meant[label], classes) for label in used}
    unknown = [label for label in used if names[label] is None]
    if unknown and (settings.unknown_labels == "error" or unknown == used):
        raise _unknown_class_error({label: meant[label] for label in unknown}, classes)
    renamed = [f"{a!r} is {b!r}" for a, b in names.items() if b and fold_name(a) != fold_name(b)]
    notes = dataset.notes + ([f"Labels: {listing(renamed, 12)}."] if renamed else [])
    samples = dataset.samples
    if settings.aliases:
        own = (
            tuple(normalize_label(n) for n in dataset.classes_of(s) if names[n]) for s in samples
        )
        samples = [replace(s, own_labels=each) for s, each in zip(samples, own, strict=True)]

    def rename(entry: Skipped) -> Skipped:
        own = (match_class(aliases.get(label_key(name), name), classes) for name in entry.classes)
        return replace(entry, classes=tuple(filter(None, own))) if entry.classes else entry

    skipped = list(map(rename, dataset.skipped))
    dataset = replace(
        dataset, classes=tuple(classes), samples=samples, notes=notes, skipped=skipped
    )
    return (
        _rename_findings(dataset, names) if dataset.multi_label else _rename_classes(dataset, names)
    )


def _unknown_class_error(meant: dict[str, str], classes: Sequence[str]) -> UnknownClassError:
    """`meant` gives each label that the study lacks its alias, or else the label itself."""
    shown = [f"{a!r}" + f" (an alias of {b!r})" * (a != b) for a, b in meant.items()]
    if len(meant) == 1:
        problem = f"the class {shown[0]}, which is"
        hint = suggest_class(next(iter(meant.values())), classes)
    else:
        problem = f"the {len(meant)} classes {listing(shown, _MOST_LISTED)}, which are"
        close = {a: closest_class(b, classes) for a, b in list(meant.items())[:_MOST_LISTED]}
        pairs = ", ".join(f"{b!r} for {a!r}" for a, b in close.items() if b)
        hint = f" Did you mean {pairs}?" if pairs else ""
    return UnknownClassError(
        f"The data has {problem} not among the study's classes: {listing(classes, 12)}.{hint} Map "
        f"{'it' if len(meant) == 1 else 'them'} with data.aliases, or have the study set "
        "data.unknown_labels=skip."
    )


def _rename_findings(dataset: Dataset, names: dict[str, str | None]) -> Dataset:
    """An image stays when one of its findings is not the study's."""
    notes = list(dataset.notes)
    if others := [label for label, name in names.items() if name is None]:
        notes.append(f"The study does not ask for these findings: {listing(others, 12)}.")
    unasked = [name for name in dataset.classes if name not in names.values()]
    if unasked and dataset.knows_other_findings:
        notes.append(
            f"The data has one class an image, so these findings are taken to be absent in all: "
            f"{listing(unasked, 12)}."
        )
        unasked = []
    elif unasked:
        notes.append(
            f"These findings have no column and are named in no row, so they are not known: "
            f"{listing(unasked, 12)}. If they were looked for, give each finding a column."
        )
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
