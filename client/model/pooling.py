"""A case's features are the mean of its images', and so its logits are the mean of theirs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fedprompt.client.data.dataset import Sample, images_of


def pool_cases(samples: Sequence[Sample], compute: Callable[[Sequence[Sample]], Tensor]) -> Tensor:
    """(..., cases, features), where `compute` gives (..., images, features) for single images."""
    if not any(sample.images for sample in samples):
        return compute(samples)
    sizes = [len(sample.images) or 1 for sample in samples]
    features = compute(images_of(samples)).split(sizes, dim=-2)
    return torch.stack([each.mean(-2) for each in features], dim=-2)


def for_each_image(prompts: Tensor, samples: Sequence[Sample]) -> Tensor:
    """Repeats prompts of (cases, groups, depth, tokens, width) for the images of each case."""
    if prompts.ndim < 5 or not any(sample.images for sample in samples):
        return prompts
    pairs = zip(prompts.split(1), samples, strict=True)
    return torch.cat([own.expand(len(s.images) or 1, -1, -1, -1, -1) for own, s in pairs])
