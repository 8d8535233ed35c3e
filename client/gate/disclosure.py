"""Which counts and scores a site lets out, under its policy and the study's privacy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedprompt.client.data.dataset import Sample
from fedprompt.client.data.splitting import split_unit
from fedprompt.client.gate.policy import DeclinedError, Policy
from fedprompt.client.learners.base import Learner
from fedprompt.client.privacy.budget import Budget
from fedprompt.common.settings.study import Study
from fedprompt.common.tasks.base import Task
from fedprompt.common.tasks.multi_label import UNKNOWN
from fedprompt.common.tasks.scores import HEADLINE, Confusion
from fedprompt.common.wire.messages import EvaluateReply, EvaluateRequest, ModelKind, Rule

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


def sends_class_weights(learner: Learner, policy: Policy) -> bool:
    """Whether updates hold weights for each class, which are sums of features by another name."""
    study = learner.study
    if study.given_model or not study.spec.trains or policy.trusts_noise(study):
        return False
    return study.spec.has_class_weights or bool(learner.class_tensors - {*study.spec.class_prompts})


def check_training(learner: Learner, policy: Policy) -> None:
    """Declines settings with which an update would be the gradient of one image or a few."""
    settings = learner.study.training
    if policy.trusts_noise(learner.study) or policy.min_summed_class == 1:
        return
    if settings.batch_size < policy.min_summed_class:
        raise DeclinedError(Rule.MIN_SUMMED_CLASS, f"a batch would hold {settings.batch_size}")
    decay = settings.weight_decay * settings.learning_rate
    decay *= max(map(learner.learning_rate_factor, learner.shapes), default=1)
    if decay / (1 - settings.momentum * (settings.optimizer == "sgd")) > _MOST_DECAY:
        raise DeclinedError(
            Rule.MIN_SUMMED_CLASS, "the weight decay would leave only the last batches in an update"
        )


def trainable(samples: Sequence[Sample], study: Study, policy: Policy) -> list[Sample]:
    """Whatever the method, the gradient for a class of one image is that image's own."""
    fewest = 1 if policy.trusts_noise(study) else policy.min_summed_class
    return without_small_classes(samples, study.prediction_task, fewest)


def summable(samples: Sequence[Sample], study: Study, policy: Policy) -> list[Sample]:
    """The training images whose features may be summed.

    Enough noise hides a small class, and leaving it out would then give it away.
    """
    fewest = 1 if policy.trusts_noise(study) else policy.fewest_in_a_sum
    kept = without_small_classes(samples, study.prediction_task, fewest)
    if len(kept) < policy.min_summed_images:
        raise DeclinedError(Rule.MIN_SUMMED_IMAGES, f"the sums would hold {len(kept)} images")
    return kept


def without_small_classes(samples: Sequence[Sample], task: Task, fewest: int) -> list[Sample]:
    """Leaves out the images of each class that has fewer patients than that."""
    truths = task.encode_targets(samples)
    groups = task.members(truths)
    if task.is_multi:  # The sum of those that are not known follows from the others.
        groups = np.column_stack([groups, truths == UNKNOWN])
    patients = np.unique([split_unit(sample) for sample in samples], return_inverse=True)[1]
    is_kept = np.ones(len(samples), bool)
    while small := [own for own in groups.T if 0 < len({*patients[own & is_kept]}) < fewest]:
        is_kept &= ~np.any(small, axis=0)
    return [sample for sample, is_own in zip(samples, is_kept, strict=True) if is_own]


def check_class_weights(weights: np.ndarray, counts: Sequence[int], policy: Policy) -> None:
    """Declines weights that would make the sum of products that of a few images alone."""
    order = np.argsort(-weights, kind="stable")
    images = np.array(counts)[order]
    mass = images * weights[order]
    if mass[images.cumsum() < policy.min_summed_images].sum() > _MOST_SHARE * mass.sum():
        raise DeclinedError(Rule.MIN_SUMMED_IMAGES, "the classes' weights single out a few images")


def evaluation(
    request: EvaluateRequest, statistics: Mapping[ModelKind, Confusion], policy: Policy
) -> EvaluateReply:
    if request.part == "train" and not policy.allows([1]):
        # Their number is known, so a score, or the counts of some classes, gives the others away.
        rule = Rule.MIN_COUNT if policy.label_counts else Rule.LABEL_COUNTS
        raise DeclinedError(rule, "scores on training images would reveal label counts")
    if policy.allows(count for each in statistics.values() for count in each.disclosed()):
        return EvaluateReply.of(request.round, statistics)
    task = replace(request.study.prediction_task, classes=request.classes)
    scores = {kind: headline(each, task, policy, _DECIMALS) for kind, each in statistics.items()}
    told = {kind: each for kind, each in scores.items() if each}
    return EvaluateReply(round=request.round, confusions=None, scores=told)


def headline(
    statistic: Confusion, task: Task, policy: Policy, decimals: int | None = None
) -> dict[str, float]:
    exact = task.scores(statistic)
    decimals = decimals or (6 if policy.allows(statistic.disclosed()) else _DECIMALS)
    is_told = exact["images"] >= policy.min_count
    return {n: round(exact[n], decimals) for n in HEADLINE if is_told and exact[n] is not None}
