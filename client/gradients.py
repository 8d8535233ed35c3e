"""A batch's gradient, taken in pieces where `full` prompts would need too much memory at once."""

import torch
from torch import Tensor

from fedprompt.client.learners.base import Batch, Learner, LocalState, Received, Tensors


def backward(learner: Learner, state: LocalState, batch: Batch, received: Received) -> Tensor:
    """Adds the gradient of the mean loss to the prompts, and returns each image's loss."""
    encoded = learner.encode_prompts(state.prompts)
    pieces = learner.micro_batches(len(batch.labels), encoded.get("visual"))
    if len(pieces) == 1:
        losses = learner.batch_losses(encoded, state, batch, received)
        losses.mean().backward()
        return losses.detach()

    # The text tower runs once each way, however many pieces there are.
    held = {name: value.detach().requires_grad_() for name, value in encoded.items()}
    through = _through_whole_batch if learner.needs_whole_batch else _piece_by_piece
    losses = through(learner, held, pieces, state, batch, received)
    torch.autograd.backward(list(encoded.values()), [value.grad for value in held.values()])
    return losses


def _through_whole_batch(
    learner: Learner,
    encoded: Tensors,
    pieces: list[slice],
    state: LocalState,
    batch: Batch,
    received: Received,
) -> Tensor:
    """Finds the features' gradient first, and then runs each piece again to take it back."""
    with torch.no_grad():
        features = learner.image_features(batch.samples, encoded["visual"])
    learner.observe(state, features.clone(), batch.labels)
    losses = learner.image_losses(encoded, features.requires_grad_(), batch.labels, state, received)
    losses.mean().backward()
    assert features.grad is not None
    for piece in pieces:
        again = learner.image_features(batch.samples[piece], encoded["visual"])
        again.backward(features.grad[:, piece])
    return losses.detach()


def _piece_by_piece(
    learner: Learner,
    encoded: Tensors,
    pieces: list[slice],
    state: LocalState,
    batch: Batch,
    received: Received,
) -> Tensor:
    parts = []
    for piece in pieces:
        features = learner.image_features(batch.samples[piece], encoded["visual"])
        losses = learner.image_losses(encoded, features, batch.labels[piece], state, received)
        (losses.sum() / len(batch.labels)).backward()
        parts.append(losses.detach())
    return torch.cat(parts)
