"""Classifies new images with a stored model."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fedprompt.client import inference
from fedprompt.client.cases import projections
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

_Personal = Callable[[Learner], Tensors]


class Row(NamedTuple):
    path: str
    # A class, or with several findings an image those that are named.
    label: list[int]
    probabilities: list[float]
    logits: list[float]
    flagged: bool | None = None
    candidates: list[int] | None = None
    unfamiliar: bool | None = None


def predict(
    model: ModelFile, paths: Sequence[Path], personal: _Personal | None, uncertainty: bool = False
) -> Iterator[Row]:
    """Bad arguments are refused at once, not when the first row is asked for."""
    source = Files(Path(), model.study.data.window)
    images = [image for path in paths for image in _images(path, source)]
    learner, classifier = opened(model, personal)
    rows = partial(_rows, learner, model.calibration, uncertainty)
    return _classified(classifier, images, rows)


def opened(model: ModelFile, personal: _Personal | None) -> tuple[Learner, Classifier]:
    learner = load_learner(model)
    prompts = personal(learner) if personal else learner.tensors(model.prompts)
    return learner, learner.classifier(prompts, model.study.classes)


def personal_arrays(model: ModelFile, personal: _Personal) -> Arrays:
    return to_arrays(personal(load_learner(model)))


def load_learner(model: ModelFile) -> Learner:
    study, device = model.study, Device.choose(model.study.compute)
    backbone = Backbone.from_folder(pull(study.backbone.model), study.backbone, device)
    backbone.require_fingerprint(study.backbone.fingerprint)
    learner = new_learner(study, ImageEncoder(backbone), model.codebook)
    # The first axis may differ: a site may have more groups of prompts than the global model.
    expected = {name: shape[1:] for name, shape in learner.shapes.items()}
    if {name: value.shape[1:] for name, value in model.prompts.items()} != expected:
        raise InputError("The model file is damaged: its prompts do not fit its own settings.")
    return learner


def _images(path: Path, source: Files) -> list[tuple[str, Sample]]:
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


def _rows(
    learner: Learner,
    calibration: Calibration | None,
    uncertainty: bool,
    images: list[tuple[str, Sample]],
    logits: Tensor,
) -> Iterator[Row]:
    task, raw = learner.task, logits.double().cpu().numpy()
    plain = Calibration.none(len(task.classes), task.is_multi)
    columns: dict[str, list[Any]] = {
        "path": [path for path, _ in images],
        "label": [np.flatnonzero(row).tolist() for row in plain.named(raw)],
        "probabilities": task.probabilities(logits).tolist(),
        "logits": raw.tolist(),
    }
    if calibration:
        columns["probabilities"] = np.exp(calibration.log_probabilities(raw)).tolist()
    if calibration and (point := calibration.operating_point):
        columns["flagged"] = (calibration.log_odds(raw)[:, point.index] >= point.log_odds).tolist()
    if uncertainty and calibration:
        columns["candidates"] = [
            np.flatnonzero(row).tolist() for row in calibration.candidates(raw)
        ]
    if uncertainty and calibration and (known := calibration.familiarity):
        projected = projections(learner, [sample for _, sample in images]).double().numpy()
        distances = known.log_distances(projected)
        columns["unfamiliar"] = (distances >= known.log_distance).tolist()
    for cells in zip(*columns.values(), strict=True):
        yield Row(**dict(zip(columns, cells, strict=True)))


def _classified(
    classifier: Classifier,
    images: list[tuple[str, Sample]],
    rows: Callable[[list[tuple[str, Sample]], Tensor], Iterator[Row]],
) -> Iterator[Row]:
    unreadable = []
    for start in range(0, len(images), inference.BATCH_SIZE):
        readable = []
        for path, sample in images[start : start + inference.BATCH_SIZE]:
            try:
                sample.open()
                readable.append((path, sample))
            except UnreadableImageError as error:
                unreadable.append(f"{path} ({error.reason})")
        for logits in inference.batch_logits(classifier, [sample for _, sample in readable]):
            yield from rows(readable, logits)
    if unreadable:
        raise InputError(f"{len(unreadable)} images could not be read: {listing(unreadable)}.")
