"""One site's local training, without any messages."""

from collections import Counter

import torch

from fedprompt.client.data.loading import open_dataset
from fedprompt.client.learners.base import Batch, Received, new_learner
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.training import train
from fedprompt.common.language.codebook import Codebook


def make_learner(backbone, study):
    codebook = Codebook.from_templates(study.classes)
    return new_learner(study, ImageEncoder(backbone), codebook)


def samples_of(pictures, classes=None, every=1):
    samples = [s for s in open_dataset(pictures).samples if s.part == "train"]
    return [s for s in samples if classes is None or s.label in classes][::every]


def batch_of(learner, samples):
    labels = [learner.study.classes.index(sample.label) for sample in samples]
    return Batch(samples, torch.tensor(labels, device=learner.backbone.device.kind))


def losses_of(learner, state, batch, received):
    return learner.batch_losses(learner.encode_prompts(state.prompts), state, batch, received)


def first_round(learner, samples, number=1, **vectors):
    counts, classes = Counter(s.label for s in samples), learner.study.classes
    usual = {"prior": [1 / len(classes)] * len(classes), "text": [0.0] * 5, "visual": [0.0] * 5}
    usual["counts"] = [float(counts[name]) for name in classes]
    sizes = [counts[name] for name in classes]
    return Received(learner.first_prompts(), sizes, number, usual | vectors, (), len(samples))


def trained(learner, samples):
    received = first_round(learner, samples)
    state = learner.begin(None, received)
    train(learner, state, received, samples, "site")
    return state, received
