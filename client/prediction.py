"""Classifies new images with a stored model."""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from fedprompt.client import inference
from fedprompt.client.data.dataset import Sample, UnreadableImageError
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.data.images.files import image_files
from fedprompt.client.data.npz import Npz
from fedprompt.client.learners.base import Classifier, Learner, Tensors, new_learner, to_arrays
from fedprompt.client.model.backbone import Backbone
from fedprompt.client.model.device import Device
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.model.pull import pull
from fedprompt.common.errors import InputError, listing
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.files.storage import Arrays
from fedprompt.common.statistics.calibration import Calibration
from fedprompt.common.tasks.base import Prediction

_Personal = Callable[[Learner], Tensors]
# Each image with the path that is shown for it.
_Images = list[tuple[str, Sample]]


def predict(
    model: ModelFile, paths: Sequence[Path], personal: _Personal | None, uncertainty: bool = False
) -> Iterator[Prediction]:
    """Bad arguments are refused at once, and unreadable images after all others are yielded."""
    source = Files(Path(), model.study.data.window)
    images = [image for path in paths for image in _images(path, source)]
    learner, classifier = load_classifier(model, personal)
    calibration = model.calibration or Calibration.identity(learner.task)
    return (
        prediction
        for batch in _readable_batches(images)
        for prediction in _predict_batch(learner, classifier, calibration, batch, uncertainty)
    )


def load_classifier(model: ModelFile, personal: _Personal | None) -> tuple[Learner, Classifier]:
    """The global model, or the one with the prompts that `personal` gives."""
    learner = load_learner(model)
    prompts = personal(learner) if personal else learner.tensors(model.prompts)
    return learner, learner.classifier(prompts, model.study.classes)


def personal_arrays(model: ModelFile, personal: _Personal) -> Arrays:
    return to_arrays(personal(load_learner(model)))


def load_learner(model: ModelFile) -> Learner:
    """Loads the model's backbone, and checks that it and the prompts fit the study."""
    study, device = model.study, Device.choose(model.study.compute)
    backbone = Backbone.from_folder(pull(study.backbone.model), study.backbone, device)
    backbone.require_fingerprint(study.backbone.fingerprint)
    learner = new_learner(study, ImageEncoder(backbone), model.codebook)
    # The first axis may differ: a site may have more groups of prompts than the global model.
    expected = {name: shape[1:] for name, shape in learner.shapes.items()}
    if {name: value.shape[1:] for name, value in model.prompts.items()} != expected:
        raise InputError("The model file is damaged: its prompts do not fit its own settings.")
    return learner


def _images(path: Path, source: Files) -> _Images:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_file() and path.suffix.lower() == ".npz":
        npz = Npz(path)
        names = [f"{p}/{i}" for p in npz.prefixes() for i in range(len(npz.images(p)))]
        return [(f"{path}:{name}", Sample(npz, name)) for name in names]
    files = list(image_files(path)) if path.is_dir() else [path]
    if not files:
        raise InputError(f"No images in {path}.")
    return [(str(file), Sample(source, str(file))) for file in files]


def _readable_batches(images: _Images) -> Iterator[_Images]:
    unreadable = []
    for start in range(0, len(images), inference.BATCH_SIZE):
        readable = []
        for path, sample in images[start : start + inference.BATCH_SIZE]:
            try:
                sample.open()
                readable.append((path, sample))
            except UnreadableImageError as error:
                unreadable.append(f"{path} ({error.reason})")
        if readable:
            yield readable
    if unreadable:
        raise InputError(f"{len(unreadable)} images could not be read: {listing(unreadable)}.")


def _predict_batch(
    learner: Learner,
    classifier: Classifier,
    calibration: Calibration,
    images: _Images,
    uncertainty: bool,
) -> Iterator[Prediction]:
    task, classes, samples = learner.task, learner.task.classes, [sample for _, sample in images]
    logits = inference.batch_logits(classifier, samples)
    predicted = task.positives(task.decisions(logits))
    probabilities = np.exp(calibration.log_probabilities(logits))
    columns: dict[str, list[Any]] = {
        "path": [path for path, _ in images],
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
