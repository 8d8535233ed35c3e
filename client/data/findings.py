"""Several findings an image."""

import re
from collections.abc import Iterable
from dataclasses import replace

from fedprompt.client.data.dataset import Dataset, Sample
from fedprompt.common.errors import InputError
from fedprompt.common.language.names import identity

ADVICE = 'For several findings an image, have the study set task = "multi-label".'
_NONE = ("no finding", "no findings", "nofinding", "no abnormality", "none", "nothing", "nil")


class SeveralLabelsError(InputError):
    """Data with several findings an image was read for one class an image."""

    def __init__(self, seen: str, otherwise: str = "") -> None:
        super().__init__(f"{seen} {ADVICE} {otherwise}".strip())


def means_none(label: str) -> bool:
    return identity(label) in _NONE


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
