"""Classifies new images with a stored model."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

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
from fedprompt.client.task import SiteTask
from fedprompt.common.errors import InputError, listing
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.files.storage import Arrays

# An image's path, its class, its probabilities and its logits.
_Row = tuple[str, int, list[float], list[float]]
_Personal = Callable[[Learner], Tensors]


def predict(model: ModelFile, paths: Sequence[Path], personal: _Personal | None) -> Iterator[_Row]:
    """Bad arguments are refused at once, not when the first row is asked for."""
    source = Files(Path(), model.study.data.window)
    images = [image for path in paths for image in _images(path, source)]
    learner = _learner(model)
    prompts = personal(learner) if personal else learner.tensors(model.prompts)
    return _classified(learner.task, learner.classifier(prompts, model.study.classes), images)


def personal_arrays(model: ModelFile, personal: _Personal) -> Arrays:
    return to_arrays(personal(_learner(model)))


def _learner(model: ModelFile) -> Learner:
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


def _classified(
    task: SiteTask, classifier: Classifier, images: list[tuple[str, Sample]]
) -> Iterator[_Row]:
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
            paths = [path for path, _ in readable]
            labels, probabilities = task.decisions(logits), task.probabilities(logits).tolist()
            yield from zip(paths, labels, probabilities, logits.tolist(), strict=True)
    if unreadable:
        raise InputError(f"{len(unreadable)} images could not be read: {listing(unreadable)}.")
