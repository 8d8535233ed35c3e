"""A real site's data, from its files to each study's parts. No study decides who is in which."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from fedprompt.client.data.case_finding import Found, find_scans
from fedprompt.client.data.cases import gather_cases
from fedprompt.client.data.checking import (
    check_dataset,
    decode_dataset,
    find_leaks,
    why_unusable,
)
from fedprompt.client.data.dataset import Dataset, Sample, Skipped, in_threads
from fedprompt.client.data.images.summary import ImageSummary, SummaryCache, file_stamp
from fedprompt.client.data.labels import MULTI_LABEL_ADVICE, SeveralLabelsError, UnknownClassError
from fedprompt.client.data.loading import fetch_from_pacs, open_dataset
from fedprompt.client.data.patients import listed_unit, without_patients
from fedprompt.client.data.site_cohort import COHORT_NAME, SiteSplit, Split, StudyCohort
from fedprompt.client.data.splitting import split_samples, split_unit, why_part_is_empty
from fedprompt.client.deployment.older_studies import OlderStudy, find_older_studies
from fedprompt.common.errors import InputError
from fedprompt.common.files.model_file import is_study_id
from fedprompt.common.observer import Observer
from fedprompt.common.settings.data import DataSettings
from fedprompt.common.settings.study import Study
from fedprompt.common.statistics.evidence.subgroups import ungrouped_notes
from fedprompt.common.tasks.base import TaskName
from fedprompt.common.wire.messages import PARTS, Part


def list_own_data(data: DataSettings) -> Dataset:
    """Lists the data under its own labels, with no study to say whether they are findings."""
    try:
        dataset = open_dataset(data.path, (), data)
        hints = [note for note in dataset.notes if MULTI_LABEL_ADVICE in note]
        if not hints or not why_unusable(dataset, data):
            return dataset
    except SeveralLabelsError as error:
        hints = [str(error)]
    dataset = open_dataset(data.path, (), data, task="multi-label")
    return replace(dataset, notes=[*hints, *dataset.notes])


@dataclass
class _OpenStudy:
    """The study that the site is answering."""

    study_id: str
    settings: object
    samples: list[Sample]
    # The files that it was read from, and their stamps at that time.
    watched: list[Sample]
    stamps: list[str | None]
    # Until the study has been admitted, the site's split with the patients who are new.
    unsaved: SiteSplit | None = None
    cases: list[Sample] = field(default_factory=list)


class SiteData:
    """Without a state folder it gives the split of a site that has had no study yet."""

    def __init__(self, data: DataSettings, state: Path | None, observer: Observer) -> None:
        self._data, self._state, self._observer = data, state, observer
        self.summaries = SummaryCache(state)
        self._said: set[str] = set()
        self._open: _OpenStudy | None = None

    def start(self, listed: Dataset) -> None:
        """Checks the data, and stores the cohorts of the studies of older releases."""
        try:
            dataset = check_dataset(listed, self._data, summarize=self._summarize)
        except InputError as error:
            if not self._older:
                raise
            by_file = self._data.model_copy(update={"case": None})
            dataset = check_dataset(listed, by_file, summarize=self._summarize)
            self._observer.note(f"Studies under way go on, but a new one would not start: {error}")
        self.summaries.save()
        self._said = set(dataset.notes)
        for note in dataset.notes:
            self._observer.note(note)
        self._observer.note(
            f"Data: {len(dataset.samples)} images in {len(dataset.classes)} classes."
        )
        if (split := self._stored_split()).patients and not (self._folder() / COHORT_NAME).exists():
            split.write(self._folder())
        for key, older in self._older.items():
            if older.was_answered and not (self._folder(key) / COHORT_NAME).exists():
                with suppress(InputError):  # If the study resumes, the log says what is wrong.
                    StudyCohort.from_samples(self._older_split(older)).write(self._folder(key))

    def parts_for(self, study_id: str, study: Study) -> dict[Part, list[Sample]]:
        """Raises `InputError` if a file that the study began with is gone or has changed."""
        wanted, held = (
            (study.prediction_task, study.data, study.given_study, study.fold_count),
            self._open,
        )
        is_open = held is not None and (held.study_id, held.settings) == (study_id, wanted)
        if held is None or not is_open or held.stamps != list(map(file_stamp, held.watched)):
            self._open = None
            held = self._open = self._read(study_id, study, wanted)
        return {part: [case for case in held.cases if case.part == part] for part in PARTS}

    def keep_cohort(self) -> None:
        """Stores what `parts_for` gave. A study that is declined or still waits stores nothing."""
        if (held := self._open) and held.unsaved is not None:
            if held.unsaved.patients:
                held.unsaved.write(self._folder())
            StudyCohort.from_samples(held.samples).write(self._folder(held.study_id))
            held.unsaved = None

    def forget(self) -> None:
        """For a file that turns out to be unreadable though it looks unchanged."""
        if (held := self._open) and held.stamps == list(map(file_stamp, held.watched)):
            self.summaries.clear()
        self._open = None

    def inventory(self, task: TaskName) -> tuple[Dataset, list[ImageSummary]]:
        """The data as it is now under its own labels, and each file's summary."""
        summarize = self._summarize
        fetch_from_pacs(self._data.path, self._data, self._observer)
        data, has_findings = self._data, task == "multi-label"
        listed = open_dataset(data.path, (), data, task) if has_findings else list_own_data(data)
        dataset = decode_dataset(listed, data, summarize=summarize)
        self.summaries.save()
        found = ((sample, summarize(sample)) for sample in dataset.samples)
        seen = [(sample, each) for sample, each in found if isinstance(each, ImageSummary)]
        return replace(dataset, samples=[s for s, _ in seen]), [summary for _, summary in seen]

    def made_model(self, study: Study) -> bool:
        """Whether the site took part in the study that made the given model."""
        return bool(self._origins(study))

    def split(self, own: Dataset, asked: Dataset, split: SiteSplit | None = None) -> Split:
        """The parts of `asked`, a study's view of the data. `own` has the data's own labels.

        If the site's `split` is given, new patients are added to it.
        """
        is_kept, split = split is not None, split or self._stored_split()
        found = split.extend(own.samples, self._data)
        if extra := [] if asked is own else _only_in(asked, own):
            split.add(found.samples)
            found = split.extend([*own.samples, *extra], self._data, at_least=0)
        if is_kept:
            split.add(found.samples)
        return found if asked is own else Split(*(_relabel(each, asked) for each in found))

    def _summarize(self, sample: Sample) -> ImageSummary | Skipped:
        self._observer.working("checking images")  # So that a long check is not taken for a hang.
        return self.summaries.summarize(sample)

    def _read(self, study_id: str, study: Study, wanted: object) -> _OpenStudy:
        settings, summarize = study.data.at_site(self._data), self._summarize
        stored = StudyCohort.read(self._folder(study_id))
        if not stored:
            fetch_from_pacs(self._data.path, self._data, self._observer)
        # Images that were added since a study began are not its own, whatever their labels.
        listed = _list_for(study, settings, skips_labels=bool(stored) or _hides_labels(study))
        watched = [s for s in listed.samples if not stored or s.name in stored.rows]
        held = _OpenStudy(study_id, wanted, [], watched, list(map(file_stamp, watched)))
        if stored:
            held.samples = _restore(stored, watched, settings, summarize)
        elif older := self._older.get(study_id):
            held.samples, held.unsaved = self._older_split(older), SiteSplit()
        else:
            held.unsaved = self._stored_split()
            check = decode_dataset if _hides_labels(study) else check_dataset
            dataset = check(listed, settings, summarize=summarize)
            held.samples = self._new_cohort(study, dataset, held.unsaved)
        self.summaries.save()
        held.cases = gather_cases(held.samples, settings.case_images)
        counts = Counter(case.part for case in held.cases)
        sizes = ", ".join(f"{counts[part]} {part}" for part in PARTS)
        for note in ungrouped_notes(study.evidence.groups, [s.trait for s in held.samples]):
            self._observer.note(note)
        what = "Cases" if any(case.images for case in held.cases) else "Images"
        self._observer.note(f"{what} for the study {study.name}: {sizes}.")
        return held

    def _new_cohort(self, study: Study, dataset: Dataset, split: SiteSplit) -> list[Sample]:
        listed = list_own_data(self._data)
        own = decode_dataset(listed, self._data, summarize=self._summarize)
        samples, left_out = self.split(own, dataset, split)
        notes = dataset.notes
        if study.given_model:
            # All of the site's images tell who is one patient, not only those of these classes.
            used = {
                unit
                for origin in self._origins(study)
                if (cohort := StudyCohort.read(origin))
                for unit in cohort.patients_in(
                    ("train", "validation"), own.samples + _only_in(dataset, own)
                )
            }
            every = sorted(samples + left_out, key=lambda sample: sample.name)
            samples = [replace(sample, part="test") for sample in without_patients(every, used)]
            if not samples:
                raise InputError("The model's study trained or calibrated on every patient here.")
            if count := len(every) - len(samples):
                notes = [
                    *notes,
                    f"Left out {count} images of patients whom the model's study used.",
                ]
        elif study.fold_count:
            numbers = split.number_patients(placed := own.samples + _only_in(dataset, own))
            every = sorted(_relabel(placed, dataset), key=lambda sample: sample.name)
            samples = [
                replace(s, part="train", fold=numbers[split_unit(s)] % study.fold_count)
                for s in every
            ]
        else:
            if (problem := why_part_is_empty(samples)) and not _hides_labels(study):
                raise InputError(problem)
            if _hides_labels(study) and (count := len(own.samples) - len(dataset.samples)) > 0:
                notes = [*notes, f"Left out {count} images whose labels the study lacks."]
            notes = notes + ([problem] if problem else [])
            leaks = find_leaks(samples, dataset.duplicates, left_out)
            notes = notes + leaks.notes() + overruled_notes(dataset, samples)
        for note in notes:
            if note not in self._said:
                self._observer.note(note)
        return samples

    def _origins(self, study: Study) -> list[Path]:
        """The folder of the given model's study, which an older model gives only by name."""
        if not study.given_model or not (origin := study.given_study):
            return []
        named = [
            k for k, older in self._older.items() if older.was_answered and older.name == origin
        ]
        keys = [origin] if is_study_id(origin) else named
        for key in keys:
            older = self._older.get(key)
            if older and older.was_answered and not (self._folder(key) / COHORT_NAME).exists():
                StudyCohort.from_samples(self._older_split(older)).write(self._folder(key))
        return [self._folder(key) for key in keys if (self._folder(key) / COHORT_NAME).exists()]

    def _stored_split(self) -> SiteSplit:
        """After an upgrade it starts from the split that most of the site's studies had."""
        if self._state is None:
            return SiteSplit()
        split = SiteSplit.read(self._state)
        if split.patients or any(self._state.glob(f"*/{COHORT_NAME}")):
            return split
        answered = [older for older in self._older.values() if older.was_answered]
        for usual, _ in Counter(older.draw for older in answered).most_common(1):
            for older in reversed([each for each in answered if each.draw == usual]):
                with suppress(InputError):
                    split.add(self._older_split(older))
                    break
        return split

    def _older_split(self, older: OlderStudy) -> list[Sample]:
        """As that release drew it: by the study's seed, shares and labels, and the listed ids."""
        settings = older.data.at_site(self._data).model_copy(update={"unknown_labels": "skip"})
        listed = open_dataset(settings.path, older.classes, settings, older.task)
        samples = check_dataset(listed, settings, summarize=self._summarize).samples
        drawn = split_samples(
            [replace(s, group=s.listed_id) for s in samples], settings, older.seed
        )
        if problem := why_part_is_empty(drawn):
            raise InputError(problem)
        return [replace(s, part=each.part) for s, each in zip(samples, drawn, strict=True)]

    @cached_property
    def _older(self) -> dict[str, OlderStudy]:
        return find_older_studies(self._state) if self._state else {}

    def _folder(self, study_id: str = "") -> Path:
        assert self._state
        return self._state / study_id


def _restore(
    stored: StudyCohort,
    listed: list[Sample],
    settings: DataSettings,
    summarize: Callable[[Sample], ImageSummary | Skipped],
) -> list[Sample]:
    """The files that a study began with, in their stored cases and with their volumes."""
    found = zip(listed, in_threads(summarize, listed), strict=True)
    seen = [(replace(s, content=f.content), f) for s, f in found if isinstance(f, ImageSummary)]
    summaries = {sample.name: summary for sample, summary in seen}
    samples = stored.restore([sample for sample, _ in seen])
    in_cases = Found([(sample, summaries[sample.name]) for sample in samples if sample.case])
    scans = {sample.name: sample.scan for sample, _ in find_scans(in_cases, settings).seen}
    return [replace(s, scan=scans.get(s.name)) if s.case else s for s in samples]


def overruled_notes(dataset: Dataset, samples: Sequence[Sample]) -> list[str]:
    """Says so if the data's own split has changed since the site stored its split."""
    given = {s.name: s.part for s in dataset.samples if s.part}
    drawn = {*PARTS} - {*given.values()}
    count = sum(
        given.get(s.name, s.part) != s.part and (given[s.name] != "train" or s.part not in drawn)
        for s in samples
    )
    note = (
        f"The data now puts {count} images into another part than the site's stored split does. "
        f"The stored split is kept. To split anew, delete {COHORT_NAME} in the state folder."
    )
    return [note] if count else []


def _hides_labels(study: Study) -> bool:
    """A private study is never refused for the site's labels: that would tell which it has."""
    return study.is_private and not study.given_model


def _list_for(study: Study, settings: DataSettings, skips_labels: bool) -> Dataset:
    """The data under the study's classes. With `skips_labels` there may be no image left."""
    if not skips_labels:
        return open_dataset(settings.path, study.classes, settings, study.task)
    settings = settings.model_copy(update={"unknown_labels": "skip"})
    try:
        return open_dataset(settings.path, study.classes, settings, study.task)
    except UnknownClassError:
        return Dataset(study.classes, [])


def _only_in(asked: Dataset, own: Dataset) -> list[Sample]:
    """Rows that are usable only under a study's classes or task, but for copies of other images."""
    names = {sample.name for sample in own.samples}
    if not (extra := [sample for sample in asked.samples if sample.name not in names]):
        return []
    pixels = {sample.content for sample in own.samples}
    patients = {listed_unit(sample): sample.group for sample in own.samples}
    return [
        replace(s, group=patients.get(listed_unit(s), s.group), renamed_from=s.listed_id)
        for s in extra
        if s.content not in pixels
    ]


def _relabel(placed: Sequence[Sample], asked: Dataset) -> list[Sample]:
    """The study's samples, with the parts and patients of those that have been placed."""
    found = {sample.name: sample for sample in placed}
    return [
        replace(s, part=own.part, group=own.group, renamed_from=own.renamed_from)
        for s in asked.samples
        if (own := found.get(s.name))
    ]
