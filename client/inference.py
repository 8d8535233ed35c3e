"""Runs a classifier over images, for a site's scores and for `predict` alike."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedprompt.client.data.dataset import Sample, images_of
from fedprompt.client.data.splitting import split_unit
from fedprompt.client.learners.base import Classifier, Learner, Tensors
from fedprompt.common.errors import RunError
from fedprompt.common.files.storage import Arrays, Shapes
from fedprompt.common.observer import Advanced
from fedprompt.common.seeding import generator
from fedprompt.common.statistics.evidence.cases import Cases
from fedprompt.common.statistics.evidence.questions import PROJECTIONS
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.tasks.base import Task
from fedprompt.common.tasks.scores import Confusion

BATCH_SIZE = 32
# The tensor (classes,) of a personal model that is added to its logits.
LOG_PRIOR = "log_prior"


class DivergedError(RunError):
    def __init__(self) -> None:
        super().__init__("The model's logits are not finite: its training has diverged.")


def zero_shot_classifier(learner: Learner, classes: Sequence[str]) -> Classifier:
    encoder, text = learner.encoder, learner.zero_shot_text(classes)
    return lambda samples: encoder.backbone.logits(encoder.features(samples), text)


def personal_model(
    learner: Learner, prompts: Tensors, label_counts: Sequence[int] | None, images: int
) -> Tensors:
    """A site's own `prompts`, and if the study `has_personal_prior` the logits of its class shares.

    The counts must be those that the coordinator has been told, if any. It could read others from
    the personal model's scores.
    """
    study = learner.study
    if not study.has_personal_prior or not label_counts:
        return prompts
    logits = learner.task.share_logits(torch.tensor(label_counts, dtype=torch.float32), images)
    # Training has taken only this much of the shares out of the model.
    weight = study.prior_weight if study.spec.trains else 1
    return prompts | {LOG_PRIOR: learner.backbone.device.put(weight * logits)}


def model_shapes(learner: Learner, names: Container[str]) -> Shapes:
    """Those of `learner`'s model, and of a personal model's prior if it is among `names`."""
    prior = {LOG_PRIOR: (len(learner.study.classes),)} if LOG_PRIOR in names else {}
    return learner.shapes | prior


def model_classifier(learner: Learner, model: Tensors) -> Classifier:
    """Of a global model, or of one from `personal_model`."""
    prompts = {name: value for name, value in model.items() if name != LOG_PRIOR}
    classifier = learner.classifier(prompts, learner.study.classes)
    if LOG_PRIOR not in model:
        return classifier
    return lambda samples: classifier(samples) + model[LOG_PRIOR]


def cut_into_batches(cases: Sequence[Sample]) -> list[Sequence[Sample]]:
    """Each has at most `BATCH_SIZE` images, or else one case."""
    found: list[list[Sample]] = []
    room = 0
    for case in cases:
        if (size := len(case.images) or 1) > room:
            found.append([])
            room = BATCH_SIZE
        found[-1].append(case)
        room -= size
    return [*found]


def batches(
    learner: Learner, samples: Sequence[Sample], advanced: Advanced
) -> Iterator[Sequence[Sample]]:
    """Yields the samples in batches, decodes the next batch meanwhile, and reports progress."""
    done, total = 0, len(images_of(samples))
    for batch in learner.encoder.prefetch(cut_into_batches(samples), learner.need):
        yield batch
        advanced(done := done + len(images_of(batch)), total)


def out_of_fold_classifier(learner: Learner, models: Tensors) -> Classifier:
    """Gives each case to the model that was fitted without its fold. `models` are stacked."""
    classes, count = learner.study.classes, learner.study.fold_count
    each = [
        learner.classifier({k: v[fold] for k, v in models.items()}, classes)
        for fold in range(count)
    ]

    def classify(cases: Sequence[Sample]) -> torch.Tensor:
        logits = {fold: each[fold](cases) for fold in {case.fold for case in cases}}
        return torch.stack([logits[case.fold][row] for row, case in enumerate(cases)])

    return classify


def scored_classifier(learner: Learner, model: Tensors) -> Classifier:
    """Of the model that came with a query for scores."""
    if learner.study.fold_count:
        return out_of_fold_classifier(learner, model)
    return model_classifier(learner, model)


@torch.no_grad()
def batch_logits(classifier: Classifier, batch: Sequence[Sample]) -> Real:
    """(images, classes) in float64. Raises `DivergedError` unless all are finite."""
    logits = classifier(batch).cpu().double()
    if not logits.isfinite().all():
        raise DivergedError
    return logits.numpy()


def decisions(
    learner: Learner,
    classifiers: Sequence[Classifier],
    samples: Sequence[Sample],
    advanced: Advanced = lambda done, total: None,
) -> list[list[Any]]:
    """Each classifier's decision on each image. All see a batch in turn, so it is read once."""
    found: list[list[Any]] = [[] for _ in classifiers]
    for batch in batches(learner, samples, advanced):
        for own, classifier in zip(found, classifiers, strict=True):
            own += learner.task.decisions(batch_logits(classifier, batch)).tolist()
    return found


def confusions(
    learner: Learner,
    classifiers: Sequence[Classifier],
    samples: Sequence[Sample],
    classes: Sequence[str],
    advanced: Advanced,
) -> list[Confusion]:
    """Each classifier's confusion counts, on the images that can be scored on `classes`."""
    task = replace(learner.task, classes=classes)
    samples = list(filter(task.covers, samples))
    targets = task.encode_targets(samples)
    return [task.confusion(targets, d) for d in decisions(learner, classifiers, samples, advanced)]


def project_features(learner: Learner, samples: Sequence[Sample]) -> Real:
    """(images, PROJECTIONS): frozen features along random directions that stored models rely on."""
    features = learner.encoder.deepest(samples, learner.need).cpu()
    directions = generator(0, "familiarity").normal(size=(features.shape[1], PROJECTIONS))
    return (features @ torch.from_numpy(directions).float()).double().numpy()


def model_outputs(
    learner: Learner, classifier: Classifier, samples: Sequence[Sample], advanced: Advanced
) -> Arrays:
    """The `logits` (images, classes) and `projections` (images, PROJECTIONS), in float32."""
    logits, projected = [np.zeros((0, len(learner.study.classes)))], [np.zeros((0, PROJECTIONS))]
    for batch in batches(learner, samples, advanced):
        logits.append(batch_logits(classifier, batch))
        projected.append(project_features(learner, batch))
    found = {"logits": logits, "projections": projected}
    return {name: np.concatenate(parts, dtype=np.float32) for name, parts in found.items()}


def build_cases(outputs: Arrays, samples: Sequence[Sample], task: Task) -> Cases:
    """Adds the labels to `model_outputs`. An image of no known patient or lesion counts as one."""
    numbers: dict[str, int] = {}
    return Cases(
        task,
        outputs["logits"].astype(np.float64),
        outputs["projections"].astype(np.float64),
        task.encode_targets(samples),
        np.array([numbers.setdefault(split_unit(s), len(numbers)) for s in samples], np.int64),
        [sample.trait for sample in samples],
    )
