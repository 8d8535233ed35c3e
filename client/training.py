"""The one local training loop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fedprompt.client.data.dataset import Sample
from fedprompt.client.data.splitting import split_unit
from fedprompt.client.learners.base import Batch, Learner, LocalState, Received, Tensors
from fedprompt.client.privacy import randomness
from fedprompt.client.privacy.accounting import Charge
from fedprompt.client.privacy.gradients import noised_backward
from fedprompt.common.observer import Advanced
from fedprompt.common.seeding import generator
from fedprompt.common.settings.study import Study
from fedprompt.common.settings.training import TrainingSettings

# Of a case with more, each step takes so many at random. Their mean stands in for the case's.
IMAGES_A_STEP = 8


def train(
    learner: Learner,
    state: LocalState,
    received: Received,
    samples: Sequence[Sample],
    site: str,
    charge: Charge | None = None,
    advanced: Advanced = lambda done, total: None,
    smallest_batch: int = 1,
) -> float | None:
    """Trains `state` in place for one round and returns the mean loss per image.

    Under privacy it takes exactly the steps that `charge` pays for, and has no loss to return.
    """
    if not learner.study.spec.trains:
        return None
    study, settings, device = learner.study, learner.study.training, learner.backbone.device
    state.prompts = {
        name: value.detach().clone().requires_grad_() for name, value in state.prompts.items()
    }
    optimizer = _optimizer(learner, received.round, state.prompts)
    targets = learner.task.encode_targets(samples).tolist()
    # An order that survives copying a site's images into class folders.
    samples = [
        s for _, s in sorted(zip(targets, samples, strict=True), key=lambda p: (p[0], p[1].name))
    ]
    if charge:
        batches = _poisson_batches(samples, settings, charge)
    else:
        random = generator(study.seed, "batches", site, received.round)
        batches = _shuffled_batches(samples, settings, random, smallest_batch)
    total = torch.zeros((), device=device.kind)
    done, due = 0, sum(map(len, batches))
    for chosen in learner.encoder.prefetch(batches, learner.need):
        batch = Batch(chosen, device.put(learner.task.target_tensor(chosen)))
        optimizer.zero_grad()
        if charge:
            expected = charge.sample_rate * received.train_images
            noised_backward(learner, state, batch, received, charge.noise_multiplier, expected)
        else:
            total += backward(learner, state, batch, received).sum()
        if (penalty := learner.penalty(state.prompts, received)) is not None:
            penalty.backward()
        # Under privacy every row moves: one that rested would tell which classes a batch lacked.
        rows = {} if charge else learner.rows_to_train(batch)
        _step(optimizer, state.prompts, rows)
        done += len(chosen)
        advanced(done, due)
    state.prompts = {name: value.detach() for name, value in state.prompts.items()}
    return None if charge else float(total) / max(1, settings.epochs * len(samples))


def _shuffled_batches(
    samples: Sequence[Sample],
    settings: TrainingSettings,
    random: np.random.Generator,
    smallest: int,
) -> list[list[Sample]]:
    batches = []
    for _ in range(settings.epochs):
        order = [samples[index] for index in random.permutation(len(samples))]
        if settings.views > 1:
            order = [_with_view(s, int(random.integers(settings.views)), settings) for s in order]
        order = [_with_few_images(case, random.random) for case in order]
        size = settings.batch_size_for(len(order))
        starts = list(range(0, max(1, len(order) - smallest + 1), size))
        batches += [order[start:end] for start, end in pairwise([*starts, len(order)])]
    return batches


def _poisson_batches(
    samples: Sequence[Sample], settings: TrainingSettings, charge: Charge
) -> list[list[Sample]]:
    """A step takes each patient by chance, with all of their images."""
    by_patient: dict[str, list[Sample]] = {}
    for sample in samples:
        by_patient.setdefault(split_unit(sample), []).append(sample)
    patients, batches = list(by_patient.values()), []
    for _ in range(charge.steps):
        drawn = randomness.poisson_sample(len(patients), charge.sample_rate)
        chosen = [_with_few_images(s, randomness.uniform) for i in drawn for s in patients[i]]
        if settings.views > 1:
            views = (randomness.uniform(len(chosen)) * settings.views).astype(int).tolist()
            chosen = [_with_view(s, v, settings) for s, v in zip(chosen, views, strict=True)]
        batches.append(chosen)
    return batches


def _with_view(sample: Sample, view: int, settings: TrainingSettings) -> Sample:
    if not view:
        return sample
    images = tuple(_with_view(image, view, settings) for image in sample.images)
    return replace(sample, view=view, augmentation=settings.augmentation, images=images)


def _with_few_images(case: Sample, uniform: Callable[[int], np.ndarray]) -> Sample:
    if len(case.images) <= IMAGES_A_STEP:
        return case
    drawn = sorted(uniform(len(case.images)).argsort()[:IMAGES_A_STEP])
    return replace(case, images=tuple(case.images[index] for index in drawn))


def learning_rate(study: Study, server_round: int) -> float:
    return study.training.learning_rate * study.rate_share(server_round)


def _optimizer(learner: Learner, server_round: int, prompts: Tensors) -> torch.optim.Optimizer:
    """A new one every round, since old moments belong to prompts that averaging has replaced."""
    settings, rate = learner.study.training, learning_rate(learner.study, server_round)
    parameters = [
        {"params": [value], "lr": rate * learner.learning_rate_factor(name)}
        for name, value in prompts.items()
    ]
    if settings.optimizer == "adam":
        betas = (settings.momentum, 0.999)
        return torch.optim.AdamW(parameters, rate, betas, weight_decay=settings.weight_decay)
    return torch.optim.SGD(parameters, rate, settings.momentum, weight_decay=settings.weight_decay)


@torch.no_grad()
def _step(optimizer: torch.optim.Optimizer, prompts: Tensors, rows: Tensors) -> None:
    """Rows outside `rows` are put back, moments included: a zero gradient would still move them."""
    held = []
    for name, trained in rows.items():
        prompt = prompts[name]
        resting = ~trained.view(-1, *[1] * (prompt.ndim - 1))
        if prompt.grad is not None:
            prompt.grad.masked_fill_(resting, 0)
        before = {key: value.clone() for key, value in _rowwise(optimizer, prompt).items()}
        held.append((prompt, resting, before))
    optimizer.step()
    for prompt, resting, before in held:
        for key, value in _rowwise(optimizer, prompt).items():
            value.copy_(torch.where(resting, before.get(key, 0.0), value))


def _rowwise(optimizer: torch.optim.Optimizer, prompt: Tensor) -> Tensors:
    moments = optimizer.state.get(prompt, {})
    return {"prompt": prompt} | {k: v for k, v in moments.items() if v.shape == prompt.shape}


def backward(learner: Learner, state: LocalState, batch: Batch, received: Received) -> Tensor:
    """Adds the gradient of the mean loss to the prompts, and returns the losses, (images,)."""
    encoded = learner.encode_prompts(state.prompts)
    parts = learner.micro_batches(batch.samples, encoded.get("visual"))
    if len(parts) == 1:
        losses = learner.batch_losses(encoded, state, batch, received)
        losses.mean().backward()
        return losses.detach()

    # The text tower runs once each way, however many micro-batches there are.
    held = {name: value.detach().requires_grad_() for name, value in encoded.items()}
    samples, labels, visual = batch.samples, batch.labels, held["visual"]
    if learner.needs_whole_batch:
        # Find the features' gradient first, then run each micro-batch again to pass it back.
        with torch.no_grad():
            features = learner.image_features(samples, visual)
        learner.observe(state, features.clone(), labels)
        losses = learner.image_losses(held, features.requires_grad_(), labels, state, received)
        losses.mean().backward()
        assert features.grad is not None
        for part in parts:
            learner.image_features(samples[part], visual).backward(features.grad[:, part])
    else:
        losses = visual.new_zeros(len(labels))
        for part in parts:
            features = learner.image_features(samples[part], visual)
            own = learner.image_losses(held, features, labels[part], state, received)
            (own.sum() / len(labels)).backward()
            losses[part] = own.detach()
    torch.autograd.backward(list(encoded.values()), [value.grad for value in held.values()])
    return losses.detach()
