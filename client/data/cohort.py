"""A cohort: each case's name, label, patient, site and part, stored when a run begins.

From then on the run opens its images by name, so a better reader cannot change its split.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedprompt.client.data.cases import gather_cases
from fedprompt.client.data.dataset import Sample, Scan, UnreadableImageError, files_of, in_threads
from fedprompt.client.data.images.summary import content_of
from fedprompt.client.data.labels import parse_findings
from fedprompt.client.data.loading import open_source, open_study_data
from fedprompt.common import migrations
from fedprompt.common.errors import DamagedError, InputError
from fedprompt.common.files import storage
from fedprompt.common.observer import Observer
from fedprompt.common.settings.loading import amend
from fedprompt.common.settings.study import Study
from fedprompt.common.wire.messages import Part

COHORT_NAME = "splits.json"
_CHANGED = "The data has changed since the run began"

SiteParts = dict[Part, list[Sample]]
# For each part, the label of each image by its name.
_Labels = dict[Part, dict[str, str]]


@dataclass(frozen=True)
class Cohort:
    sites: dict[str, _Labels]
    # The images of the classes that no site trains on.
    novel: _Labels
    # By image name, where one is known. `None` in an older run that has not been resumed yet.
    patients: dict[str, str] | None
    # Of the pixels of all images, in order.
    digest: str
    # Release 0.1.0 listed some data and decoded some images differently. Messages say so.
    from_first_release: bool = False
    # Of each case that is not one plain image: the names of its plain images, and its scans.
    cases: dict[str, list[str | dict[str, Any]]] = field(default_factory=dict)
    # By case, in a cross-validation. The first fold is left unsaid.
    folds: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_samples(cls, sites: Mapping[str, SiteParts], novel: SiteParts) -> "Cohort":
        samples = _flatten(sites, novel)
        labels = {site: _labels(parts) for site, parts in sites.items()}
        cases = {sample.name: _members(sample) for sample in samples if sample.files}
        digest = _total(_digests(_files(samples)))
        folds = {sample.name: sample.fold for sample in samples if sample.fold}
        return cls(labels, _labels(novel), _patients(samples), digest, cases=cases, folds=folds)

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / COHORT_NAME).exists()

    @classmethod
    def read(cls, folder: Path) -> "Cohort":
        try:
            return cls(**storage.read_json(folder / COHORT_NAME, migrations.COHORT))
        except TypeError as error:
            raise DamagedError(f"{folder / COHORT_NAME} is damaged.") from error

    def write(self, folder: Path) -> None:
        storage.write_json(folder / COHORT_NAME, vars(self), migrations.COHORT)

    def has_split(self, sites: Mapping[str, SiteParts]) -> bool:
        """Whether each site's parts hold just these names and labels."""
        return self.sites == {site: _labels(parts) for site, parts in sites.items()}

    def training_names(self) -> set[str]:
        """Of the files."""
        cases = (name for parts in self.sites.values() for name in parts["train"])
        return {file for name in cases for file, _ in self._files(name)}

    def _files(self, case: str) -> Iterator[tuple[str, Scan | None]]:
        for member in self.cases.get(case, [case]):
            if isinstance(member, str):
                yield member, None
            else:
                scan = Scan(member["kind"], tuple(member["files"]), member["size"])
                yield from ((name, scan) for name in scan.files)

    def open(self, study: Study) -> tuple[dict[str, SiteParts], SiteParts]:
        """Each site's images and those of the novel classes, from the study's `data.path`.

        A table is read only for the columns of subgroups, which may change when a run resumes.
        """
        source, patients = open_source(study.data), self.with_patients(study).patients or {}
        listed = self._list_data(study) if study.evidence.groups else {}

        def sample(site: str, part: Part, name: str, label: str) -> Sample:
            fold = self.folds.get(name, 0)
            found = Sample(source, name, label, part, patients.get(name, ""), site, fold=fold)
            found = parse_findings(found, study.classes) if study.task == "multi-label" else found
            if name in self.cases:
                files = (replace(found, name=n, case=name, scan=s) for n, s in self._files(name))
                (found,) = gather_cases(files, study.data.case_images)
            row = listed.get(found.files[0].name if found.files else name)
            return replace(found, trait=row.trait) if row else found

        def samples(site: str, labels: _Labels) -> SiteParts:
            return {p: [sample(site, p, *row) for row in labels[p].items()] for p in labels}

        sites = {site: samples(site, labels) for site, labels in self.sites.items()}
        return sites, samples("", self.novel)

    def with_patients(self, study: Study, observer: Observer | None = None) -> "Cohort":
        """Older runs did not store their patients, so those are looked up in the data."""
        if self.patients is not None or not (listed := self._list_data(study, observer)):
            return self
        held = (*self.sites.values(), self.novel)
        names = (name for parts in held for labels in parts.values() for name in labels)
        return replace(self, patients=_patients(listed[name] for name in names if name in listed))

    def require_same_pixels(
        self, sites: Mapping[str, SiteParts], novel: SiteParts
    ) -> dict[str, bytes]:
        """Decodes what `open` gave, and returns each file's `content_digest` by its name.

        Raises `InputError` if an image is gone or has changed.
        """
        if _total(digests := _digests(_files(_flatten(sites, novel)))) == self.digest:
            return {name: content for name, (_, content) in digests.items()}
        if not self.from_first_release:
            raise InputError(f"{_CHANGED}: the same names hold other images.")
        raise InputError(
            "The same names hold other images than when the run began. Either the data has "
            "changed, or it has images that release 0.1.0 decoded differently: colour of over 8 "
            "bits, or DICOM with a VOI lookup table or padding. For those, finish the run with "
            "release 0.2.0, or start a new one."
        )

    def _list_data(self, study: Study, observer: Observer | None = None) -> dict[str, Sample]:
        """What the readers find today, by name. They may refuse what release 0.1.0 accepted."""
        if self.from_first_release:
            study = amend(study, {"data.keep_all_images": True})
        try:
            dataset = open_study_data(study)
        except InputError as error:
            if not self.from_first_release:
                raise
            (observer or Observer()).note(
                "The run keeps its images, labels and split. Its clinical scores have no "
                f"subgroups and count each image as a patient, since the data is refused: {error}"
            )
            return {}
        return {sample.name: sample for sample in dataset.samples}


def open_sites(folder: Path, study: Study) -> dict[str, SiteParts]:
    """Each site's images in the simulated run that `folder` holds."""
    return Cohort.read(folder).open(study)[0]


def _members(case: Sample) -> list[str | dict[str, Any]]:
    found = dict.fromkeys(file.scan or file.name for file in case.files)
    return [each if isinstance(each, str) else vars(each) for each in found]


def _files(cases: list[Sample]) -> list[Sample]:
    """Those of a case in order of name, and without a slice that its volume has twice."""
    scans = {
        file.scan: {*file.scan.files}
        for file in files_of(cases)
        if file.scan and file.name == file.scan.files[0]
    }
    return [
        file
        for case in cases
        for file in sorted(case.files or [case], key=lambda file: file.name)
        if not file.scan or file.name in scans[file.scan]
    ]


def _flatten(sites: Mapping[str, SiteParts], novel: SiteParts) -> list[Sample]:
    return [s for parts in (*sites.values(), novel) for part in parts.values() for s in part]


def _labels(parts: SiteParts) -> _Labels:
    return {part: {s.name: s.label for s in samples} for part, samples in parts.items()}


def _patients(samples: Iterable[Sample]) -> dict[str, str]:
    return {sample.name: sample.group for sample in samples if sample.group}


def _total(digests: Mapping[str, tuple[bytes, bytes]]) -> str:
    return hashlib.sha256(b"".join(own for own, _ in digests.values())).hexdigest()


def _digests(samples: list[Sample]) -> dict[str, tuple[bytes, bytes]]:
    """For each file, what goes into the cohort's digest, and its `content_digest`."""

    def digest(sample: Sample) -> tuple[bytes, bytes]:
        if sample.case and sample.content:
            return sample.content, sample.content
        try:
            content = content_of(image := sample.decode())
            return content if sample.case else hashlib.sha256(image.tobytes()).digest(), content
        except UnreadableImageError as error:
            raise InputError(
                f"{_CHANGED}: {sample.name} of the class {sample.label!r} is gone or cannot be "
                f"used ({error.reason})."
            ) from error

    return dict(zip((s.name for s in samples), in_threads(digest, samples), strict=True))
