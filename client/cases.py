"""Runs a model over labelled images, and keeps what the clinical scores need of each."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedprompt.client import inference
from fedprompt.client.data.dataset import Sample
from fedprompt.client.data.splitting import split_unit
from fedprompt.client.learners.base import Classifier, Learner
from fedprompt.common.files.storage import Arrays
from fedprompt.common.observer import Advanced
from fedprompt.common.seeding import generator
from fedprompt.common.statistics.evidence.cases import Cases
from fedprompt.common.statistics.evidence.questions import PROJECTIONS
from fedprompt.common.tasks.base import Task


def projections(learner: Learner, samples: Sequence[Sample]) -> Tensor:
    """The frozen features along fixed random directions, which stored models depend on."""
    features = learner.encoder.deepest(samples, learner.need).cpu()
    directions = generator(0, "familiarity").normal(size=(features.shape[1], PROJECTIONS))
    return features @ torch.from_numpy(directions).float()


def outputs(
    learner: Learner, classifier: Classifier, samples: Sequence[Sample], advanced: Advanced
) -> Arrays:
    size = inference.BATCH_SIZE
    logits, projected = [torch.zeros(0, len(learner.study.classes))], [torch.zeros(0, PROJECTIONS)]
    batches = [samples[at : at + size] for at in range(0, len(samples), size)]
    for batch in learner.encoder.ahead(batches, learner.need):
        logits.append(next(inference.batch_logits(classifier, batch)).cpu())
        projected.append(projections(learner, batch))
        advanced(sum(map(len, logits)), len(samples))
    return {"logits": torch.cat(logits).numpy(), "projections": torch.cat(projected).numpy()}


def cases_of(found: Arrays, samples: Sequence[Sample], task: Task) -> Cases:
    """An image of no known patient or lesion counts as a patient."""
    numbers: dict[str, int] = {}
    return Cases(
        found["logits"].astype(np.float64),
        found["projections"].astype(np.float64),
        task.encode_targets(samples),
        np.array([numbers.setdefault(split_unit(s), len(numbers)) for s in samples], np.int64),
        [sample.trait for sample in samples],
    )
