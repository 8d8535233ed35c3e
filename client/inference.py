"""Runs a classifier over images, for a site's scores and for `predict` alike."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedprompt.client.data.dataset import Sample
from fedprompt.client.learners.base import Classifier, Learner
from fedprompt.common.errors import RunError
from fedprompt.common.observer import Advanced
from fedprompt.common.tasks.scores import Confusion

BATCH_SIZE = 32


class DivergedError(RunError):
    def __init__(self) -> None:
        super().__init__("The model's logits are not finite: its training has diverged.")


def zero_shot_classifier(learner: Learner, classes: Sequence[str]) -> Classifier:
    encoder, text = learner.encoder, learner.zero_shot_text(classes)
    return lambda samples: encoder.backbone.logits(encoder.features(samples), text)


def batch_logits(classifier: Classifier, samples: Sequence[Sample]) -> Iterator[Tensor]:
    for start in range(0, len(samples), BATCH_SIZE):
        with torch.no_grad():
            logits = classifier(samples[start : start + BATCH_SIZE])
        if not logits.isfinite().all():
            raise DivergedError
        yield logits


def decisions(
    learner: Learner,
    classifiers: Sequence[Classifier],
    samples: Sequence[Sample],
    advanced: Advanced = lambda done, total: None,
) -> list[list[Any]]:
    """Each classifier's classes. All see a batch in turn, so that it is read only once."""
    found: list[list[Any]] = [[] for _ in classifiers]
    batches = [samples[at : at + BATCH_SIZE] for at in range(0, len(samples), BATCH_SIZE)]
    for batch in learner.encoder.ahead(batches, learner.need):
        for own, classifier in zip(found, classifiers, strict=True):
            own += learner.task.decisions(next(batch_logits(classifier, batch)))
        advanced(len(found[0]) if found else 0, len(samples))
    return found


def confusions(
    learner: Learner,
    classifiers: Sequence[Classifier],
    samples: Sequence[Sample],
    classes: Sequence[str],
    advanced: Advanced,
) -> list[Confusion]:
    """Over the images whose class is among `classes`."""
    task, known = replace(learner.task, classes=classes), set(classes)
    samples = [sample for sample in samples if task.is_multi or sample.label in known]
    targets = task.encode_targets(samples)
    return [task.confusion(targets, g) for g in decisions(learner, classifiers, samples, advanced)]
