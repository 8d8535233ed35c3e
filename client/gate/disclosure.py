"""Which counts and scores a site lets out, under its policy and the study's privacy."""

from collections.abc import Sequence

import numpy as np

from fedprompt.client.data.dataset import Sample
from fedprompt.client.data.splitting import split_unit
from fedprompt.client.gate.policy import DeclinedError, Policy
from fedprompt.client.learners.base import Learner
from fedprompt.client.privacy.budget import Budget
from fedprompt.common.settings.study import Study
from fedprompt.common.tasks.base import Task
from fedprompt.common.tasks.scores import HEADLINE, Confusion
from fedprompt.common.wire.messages import Rule

# An exact fraction would give away the counts behind it. Of a few images, a rounded one does too.
_DECIMALS = 2
# The share of the prompts that one step may forget. An update then spans 100 steps or all.
_MOST_DECAY = 0.01
# Of the weight in a sum of products, on fewer than `min_summed_images` images.
_MOST_SHARE = 0.99


def label_counts(
    counts: Sequence[int], study: Study, policy: Policy, budget: Budget | None
) -> tuple[int, ...] | None:
    if budget is None:
        return tuple(counts) if policy.allows(counts) else None
    if not study.needs_label_counts:
        return None
    return tuple(count if count >= policy.min_count else 0 for count in budget.histogram(counts))


def check_counts(counts: Sequence[int], study: Study, policy: Policy) -> None:
    """Under privacy the exact counts decide nothing, not even this."""
    if study.needs_label_counts and not study.is_private and not policy.allows(counts):
        raise DeclinedError(Rule.MIN_COUNT, f"{study.method} needs every class's count")


def has_class_weights(learner: Learner) -> bool:
    """Whether updates hold weights for each class, which are sums of features by another name."""
    spec = learner.study.spec
    return spec.has_class_weights or bool(learner.class_tensors - {*spec.class_prompts})


def check_training(learner: Learner, policy: Policy) -> None:
    """Declines settings with which an update would be the gradient of one image or a few."""
    settings = learner.study.training
    if policy.min_summed_class == 1:
        return
    if settings.batch_size < policy.min_summed_class:
        raise DeclinedError(Rule.MIN_SUMMED_CLASS, f"a batch would hold {settings.batch_size}")
    decay = settings.weight_decay * settings.learning_rate
    decay *= max(map(learner.learning_rate_factor, learner.shapes), default=1)
    if decay / (1 - settings.momentum * (settings.optimizer == "sgd")) > _MOST_DECAY:
        raise DeclinedError(
            Rule.MIN_SUMMED_CLASS, "the weight decay would leave only the last batches in an update"
        )


def summable(
    samples: Sequence[Sample], study: Study, policy: Policy, is_noised: bool
) -> list[Sample]:
    """The training images whose features may be summed.

    Enough noise hides a small class, and leaving it out would then give it away.
    """
    fewest = 1 if is_noised else policy.fewest_in_a_sum
    kept = without_small_classes(samples, study.prediction_task, fewest)
    if len(kept) < policy.min_summed_images:
        raise DeclinedError(Rule.MIN_SUMMED_IMAGES, f"the sums would hold {len(kept)} images")
    return kept


def without_small_classes(samples: Sequence[Sample], task: Task, fewest: int) -> list[Sample]:
    """Leaves out the images of each class that has fewer patients than that.

    The site's own labels count too, or a study could merge a lone patient's into a large class.
    """
    groups = task.summed_sets(task.encode_targets(samples))
    own = sorted({label for sample in samples for label in sample.own_labels})
    if own:
        labels = [[label in sample.own_labels for label in own] for sample in samples]
        groups = np.column_stack([groups, labels])
    patients = np.unique([split_unit(sample) for sample in samples], return_inverse=True)[1]
    is_kept = np.ones(len(samples), bool)
    while small := [own for own in groups.T if 0 < len({*patients[own & is_kept]}) < fewest]:
        is_kept &= ~np.any(small, axis=0)
    return [sample for sample, is_own in zip(samples, is_kept, strict=True) if is_own]


def check_image_weights(weights: np.ndarray, policy: Policy) -> None:
    """Declines weights that would make the sum of products that of a few images alone."""
    levels, images = (each[::-1] for each in np.unique(weights, return_counts=True))
    mass = levels * images
    if mass[images.cumsum() < policy.min_summed_images].sum() > _MOST_SHARE * mass.sum():
        raise DeclinedError(Rule.MIN_SUMMED_IMAGES, "the classes' weights single out a few images")


def headline(counts: Confusion, task: Task, policy: Policy, is_counted: bool) -> dict[str, float]:
    """A site's own scores. They are coarse unless the counts behind them may leave too."""
    exact, decimals = task.scores(counts), 6 if is_counted else _DECIMALS
    is_told = exact["images"] >= policy.min_count
    return {n: round(exact[n], decimals) for n in HEADLINE if is_told and exact[n] is not None}
