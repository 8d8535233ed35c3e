"""DP-SGD's gradient: each patient's own, clipped, summed and noised."""

import warnings
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from fedprompt.client.data.splitting import split_unit
from fedprompt.client.learners.base import Batch, Learner, LocalState, Received, Tensors
from fedprompt.client.privacy import randomness

# Each image needs a backward pass of its own through the text tower. So many sentences' passes
# run as one.
_SENTENCES_AT_ONCE = 128
_IMAGES_AT_ONCE = 64


def noised_backward(
    learner: Learner,
    state: LocalState,
    batch: Batch,
    received: Received,
    noise_multiplier: float,
    expected_patients: float,
) -> None:
    """Sets every prompt's gradient, also for an empty batch: its real size must not show."""
    deviation = noise_multiplier * learner.study.privacy.clip_norm
    for name, total in clipped_sum(learner, state, batch, received).items():
        noise = torch.from_numpy(randomness.gaussian(deviation, *total.shape))
        noised = total + learner.backbone.device.put(noise)  # In float64, rounded only afterwards.
        state.prompts[name].grad = (noised / expected_patients).float()


def clipped_sum(learner: Learner, state: LocalState, batch: Batch, received: Received) -> Tensors:
    """One patient, with any number of images, moves it by at most `privacy.clip_norm`."""
    sums = {name: torch.zeros_like(prompt) for name, prompt in state.prompts.items()}
    for gradients in per_patient(learner, state, batch, received):
        for name, each in _clipped(gradients, learner.study.privacy.clip_norm).items():
            sums[name] += each.sum(0)
    return sums


def _clipped(gradients: Tensors, clip_norm: float) -> Tensors:
    """Scales each patient's gradient, over all prompts together, to at most `clip_norm`."""
    squares = torch.stack([each.flatten(1).square().sum(1) for each in gradients.values()])
    factors = (clip_norm / squares.sum(0).sqrt()).clamp(max=1)
    # What is not finite counts for nothing, or one patient would mark the whole sum.
    return {
        name: (each * factors.view(-1, *[1] * (each.ndim - 1))).nan_to_num(0, 0, 0)
        for name, each in gradients.items()
    }


def per_patient(
    learner: Learner, state: LocalState, batch: Batch, received: Received
) -> Iterator[Tensors]:
    """The mean of each patient's images' gradients, as (patients, *the prompt's shape)."""
    patients = [split_unit(sample) for sample in batch.samples]
    images, seen, order = Counter(patients), Counter[str](), iter(patients)
    unfinished: dict[str, list[Tensor]] = {}
    for gradients in per_image(learner, state, batch, received):
        means = []
        for row in zip(*gradients.values(), strict=True):
            patient, total = next(order), list(row)
            if patient in unfinished:
                total = [a + b for a, b in zip(unfinished.pop(patient), row, strict=True)]
            seen[patient] += 1
            if seen[patient] < images[patient]:
                unfinished[patient] = total
            else:
                means.append([each / images[patient] for each in total])
        if means:
            yield dict(zip(gradients, map(torch.stack, zip(*means, strict=True)), strict=True))


def per_image(
    learner: Learner, state: LocalState, batch: Batch, received: Received
) -> Iterator[Tensors]:
    """The images' gradients in order, a few at a time, each as (images, *the prompt's shape)."""
    if not batch.samples:
        return
    encoded = learner.encode_prompts(state.prompts)
    texts = [value for name, value in encoded.items() if name != "visual"]
    sentences = sum(text.shape[:-1].numel() for text in texts)
    at_once = max(1, _SENTENCES_AT_ONCE // sentences) if texts else _IMAGES_AT_ONCE
    for piece in _pieces(learner, batch, encoded.get("visual")):
        outer = _towards_encoded(learner, encoded, state, piece, received)
        for start in range(0, len(piece.samples), at_once):
            some = slice(start, start + at_once)
            gradients = _towards_prompts(encoded, {k: v[some] for k, v in outer.items()}, state)
            yield _own_rows(learner, gradients, Batch(piece.samples[some], piece.labels[some]))


def _pieces(learner: Learner, batch: Batch, visual: Tensor | None) -> Iterator[Batch]:
    for start in range(0, len(batch.samples), _IMAGES_AT_ONCE):
        part = slice(start, start + _IMAGES_AT_ONCE)
        samples, labels = batch.samples[part], batch.labels[part]
        yield from (Batch(samples[p], labels[p]) for p in learner.micro_batches(samples, visual))


def _towards_encoded(
    learner: Learner, encoded: Tensors, state: LocalState, batch: Batch, received: Received
) -> Tensors:
    """Each image's gradient for the text features and the visual prompts."""
    held = {name: value.detach().requires_grad_() for name, value in encoded.items()}
    texts = {name: value for name, value in held.items() if name != "visual"}
    # With visual prompts of its own for each image, one backward pass keeps the gradients apart.
    copies = None
    if "visual" in held:
        copies = held["visual"].expand(len(batch.samples), *held["visual"].shape)
    features = learner.image_features(batch.samples, copies)
    rows = []
    # The loss sees one image at a time, so no learner can let two meet.
    for own, label in zip(features.detach().split(1, dim=1), batch.labels.split(1), strict=True):
        own = own.clone().requires_grad_()
        loss = learner.image_losses(held, own, label, state, received)
        rows.append(torch.autograd.grad(loss.sum(), [own, *texts.values()]))
    of_features, *of_texts = zip(*rows, strict=True)
    outer = dict(zip(texts, map(torch.stack, of_texts), strict=True))
    if copies is not None:
        (outer["visual"],) = torch.autograd.grad(features, copies, torch.cat(of_features, dim=1))
    return outer


def _towards_prompts(encoded: Tensors, outer: Tensors, state: LocalState) -> Tensors:
    def one_image(own: Tensors) -> Tensors:
        outputs, prompts = [encoded[name] for name in own], list(state.prompts.values())
        gradients = torch.autograd.grad(outputs, prompts, list(own.values()), retain_graph=True)
        return dict(zip(state.prompts, gradients, strict=True))

    with warnings.catch_warnings():
        # PyTorch loops over the images for the few operations that it cannot batch, and says so.
        warnings.filterwarnings("ignore", "There is a performance drop")
        return dict(torch.vmap(one_image)(outer))


def _own_rows(learner: Learner, gradients: Tensors, batch: Batch) -> Tensors:
    """An image trains the rows that it would train alone, whatever else is in its batch."""
    alone = zip(batch.samples, batch.labels.split(1), strict=True)
    rows = [learner.rows_to_train(Batch([sample], label)) for sample, label in alone]
    for name in rows[0]:
        trained = torch.stack([own[name] for own in rows])
        trained = trained.view(*trained.shape, *[1] * (gradients[name].ndim - 2))
        gradients[name] = gradients[name].masked_fill(~trained, 0)
    return gradients
