"""Classifies new images with a stored model."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedprompt.client import inference
from fedprompt.client.data.cases import gather_cases
from fedprompt.client.data.checking import find_cases, screen_images, skipped_notes
from fedprompt.client.data.dataset import Dataset, Sample, UnreadableImageError
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.data.images.files import is_image
from fedprompt.client.data.images.summary import summarize_image
from fedprompt.client.data.loading import fetch_from_pacs, list_images
from fedprompt.client.learners.base import Classifier, Learner, Tensors, new_learner, to_arrays
from fedprompt.client.model.backbone import Backbone
from fedprompt.client.model.device import Device
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.model.pull import pull
from fedprompt.client.results import Outputs, ResultWriter
from fedprompt.common.errors import InputError, counted, listing
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.files.storage import Arrays, Shapes
from fedprompt.common.observer import Observer
from fedprompt.common.settings.data import PUBLIC
from fedprompt.common.settings.study import Study
from fedprompt.common.statistics.calibration import Calibration
from fedprompt.common.tasks.base import Prediction

_Personal = Callable[[Learner], Tensors]


class _Input(NamedTuple):
    path: str  # as it is shown
    case: Sample
    study_uid: str | None
    series_uid: str | None


_Images = list[_Input]


def predict(
    model: ModelFile,
    paths: Sequence[Path],
    personal: _Personal | None,
    uncertainty: bool,
    outputs: Outputs,
    observer: Observer,
) -> Iterator[Prediction]:
    """Bad arguments are refused at once, and unreadable images after all others are yielded."""
    if outputs.store and not model.study.data.pacs:
        raise InputError("--store needs the PACS's address: --set data.pacs=ADDRESS")
    listed = _list_inputs(paths, model.study, observer)
    learner, prompts, classifier = load_classifier(model, personal)
    images, unreadable = _screen_inputs(listed, learner, observer)
    calibration = model.calibration or Calibration.identity(learner.task)
    writer = None
    if outputs != Outputs():
        cases = [(each.path, each.case) for each in images]
        writer = ResultWriter(outputs, model, learner, prompts, classifier, cases)

    def rows() -> Iterator[Prediction]:
        done = 0
        for batch in _readable_batches(learner, images, unreadable):
            found = _predict_batch(learner, classifier, calibration, batch, uncertainty)
            for each, row in zip(batch, found, strict=True):
                yield writer.write(each.case, row) if writer else row
                observer.advanced("classifying", done := done + 1, len(images))
        problems = [f"{len(unreadable)} images could not be read: {listing(unreadable)}."] * bool(
            unreadable
        )
        if writer and (lacking := writer.problems):
            problems.append(
                f"{counted(len(lacking), 'case')} got no DICOM result: {listing(lacking)}."
            )
        if problems:
            raise InputError(" ".join(problems))

    return rows()


def load_classifier(
    model: ModelFile, personal: _Personal | None
) -> tuple[Learner, Tensors, Classifier]:
    """The global model, or the one with the prompts that `personal` gives."""
    learner = load_learner(model)
    prompts = personal(learner) if personal else learner.tensors(model.prompts)
    return learner, prompts, inference.model_classifier(learner, prompts)


def personal_arrays(model: ModelFile, personal: _Personal) -> Arrays:
    return to_arrays(personal(load_learner(model)))


def load_learner(model: ModelFile) -> Learner:
    """Loads the model's backbone, and checks that it and the prompts fit the study."""
    study, device = model.study, Device.choose(model.study.compute)
    backbone = Backbone.from_folder(pull(study.backbone.model), study.backbone, device)
    backbone.require_fingerprint(study.backbone.fingerprint)
    learner = new_learner(study, ImageEncoder(backbone), model.codebook)
    if not _fits(model.prompts, inference.model_shapes(learner, model.prompts)):
        raise InputError("The model file is damaged: its prompts do not fit its own settings.")
    return learner


def _fits(prompts: Arrays, shapes: Shapes) -> bool:
    """The prompts' first axis may differ: a site may have more groups than the global model."""
    return prompts.keys() == shapes.keys() and all(
        prompts[name].shape == shape
        or (name != inference.LOG_PRIOR and prompts[name].shape[1:] == shape[1:])
        for name, shape in shapes.items()
    )


def _list_inputs(
    paths: Sequence[Path], study: Study, observer: Observer
) -> list[tuple[Path, Dataset]]:
    """The images of each folder, table or `.npz` file, and of each run of single files."""

    def open_collection(path: Path) -> tuple[Path, Dataset] | None:
        if not path.exists() and not str(path).startswith(PUBLIC):
            raise InputError(f"{path} does not exist.")
        is_file = path.exists() and not path.is_dir() and path.suffix.lower() != ".npz"
        if is_file and (is_image(path) or not path.is_file()):
            return None
        fetch_from_pacs(path, study.data, observer)
        try:
            return path, list_images(path, study)
        except InputError:
            if is_file and len(paths) > 1:  # A stray file is named at the end.
                return None
            raise

    listed = []
    opened = [(path, open_collection(path)) for path in paths]
    for are_files, run in groupby(opened, key=lambda each: each[1] is None):
        if are_files:
            listed.append((Path(), list_images([path for path, _ in run], study)))
        else:
            listed += [found for _, found in run if found]
    return listed


def _screen_inputs(
    listed: list[tuple[Path, Dataset]], learner: Learner, observer: Observer
) -> tuple[_Images, list[str]]:
    """Leaves out what `check` does. Gives the images to classify, and the unreadable ones."""
    study, images, unreadable = learner.study, [], []
    advanced = partial(observer.advanced, "checking")
    keep = partial(learner.encoder.keep_pixels, need=learner.need)
    for path, dataset in listed:
        screened = screen_images(dataset, study.data, advanced, partial(summarize_image, keep=keep))
        found, question = find_cases(screened, study.data, dataset.is_export, [])
        if question:
            raise InputError(question)
        for note in found.notes + skipped_notes([e for e in found.skipped if not e.is_fault]):
            observer.note(note)
        source = dataset.samples[0].source if dataset.samples else None
        root = source.root if isinstance(source, Files) else None
        headers = {sample.name: summary.header for sample, summary in found.seen}
        has_ids = study.data.case == "patient" or path.is_file()
        for case in gather_cases((sample for sample, _ in found.seen), study.data.case_images):
            first = case.files[0].name if case.files else case.name
            is_path = first == case.name or (not has_ids and first.startswith(f"{case.name}/"))
            shown = str(root / case.name) if root else f"{path}:{case.name}"
            own = [header for file in case.files or [case] if (header := headers[file.name])]
            uids = (
                "|".join(sorted({*ids})) or None
                for ids in ((h.study for h in own), (h.series for h in own))
            )
            images.append(_Input(shown if is_path else case.name, case, *uids))
        unreadable += [
            f"{e.file if e.is_case and has_ids else (root or path) / e.file} ({e.reason})"
            for e in found.skipped
            if e.is_fault
        ]
    if not images and not unreadable:
        raise InputError(f"No images to classify in {listing([str(path) for path, _ in listed])}.")
    return images, unreadable


def _readable_batches(
    learner: Learner, images: _Images, unreadable: list[str]
) -> Iterator[_Images]:
    remaining = iter(images)
    batches = inference.cut_into_batches([each.case for each in images])
    for batch in learner.encoder.prefetch(batches, learner.need):
        readable = []
        for case, each in zip(batch, remaining, strict=False):
            try:
                learner.encoder.require_pixels(case)
                readable.append(each)
            except UnreadableImageError as error:
                unreadable.append(f"{each.path} ({error.reason})")
        if readable:
            yield readable


def _predict_batch(
    learner: Learner,
    classifier: Classifier,
    calibration: Calibration,
    images: _Images,
    uncertainty: bool,
) -> Iterator[Prediction]:
    task, classes, samples = learner.task, learner.task.classes, [each.case for each in images]
    logits = inference.batch_logits(classifier, samples)
    predicted = task.positives(task.decisions(logits))
    probabilities = np.exp(calibration.log_probabilities(logits))
    columns: dict[str, list[Any]] = {
        "path": [each.path for each in images],
        "study_uid": [each.study_uid for each in images],
        "series_uid": [each.series_uid for each in images],
        "label": ["|".join(compress(classes, row)) for row in predicted],
        "probabilities": [dict(zip(classes, row, strict=True)) for row in probabilities.tolist()],
        "logits": [dict(zip(classes, row, strict=True)) for row in logits.tolist()],
    }
    if point := calibration.operating_point:
        is_flagged = calibration.log_odds(logits)[:, point.index] >= point.log_odds
        columns["flagged"] = is_flagged.tolist()
    if uncertainty:
        candidates = calibration.candidates(logits, predicted)
        columns["candidates"] = [tuple(compress(classes, row)) for row in candidates]
    if uncertainty and (detector := calibration.familiarity):
        projections = inference.project_features(learner, samples)
        columns["unfamiliar"] = detector.is_outlier(projections).tolist()
    for cells in zip(*columns.values(), strict=True):
        yield Prediction(**dict(zip(columns, cells, strict=True)))
