"""Which counts and scores a site lets out, under its policy and the study's privacy."""

from collections.abc import Sequence

import numpy as np

from fedprompt.client.data.dataset import Sample, images_of
from fedprompt.client.data.splitting import split_unit
from fedprompt.client.gate.policy import DeclinedError, Policy
from fedprompt.client.learners.base import Learner
from fedprompt.common.settings.study import Study
from fedprompt.common.statistics.evidence.coarse import DECIMALS
from fedprompt.common.tasks.base import Task
from fedprompt.common.tasks.scores import HEADLINE, Confusion
from fedprompt.common.wire.messages import Rule

# The share of the prompts that one step may forget. An update then spans 100 steps or all.
_MOST_DECAY = 0.01
# Of the weight in a sum of products, on fewer than `min_summed_images` images.
_MOST_SHARE = 0.99


def coarse_counts(samples: Sequence[Sample], task: Task, policy: Policy) -> tuple[int, ...]:
    """The images of each class. A label of fewer than `min_count` patients counts as that many.

    That goes by the site's own labels, or an alias would add a small one to a known count.
    """
    if policy.min_count == 1:
        return task.label_counts(samples)
    patients, has = _patient_numbers(samples), task.positives(task.encode_targets(samples))
    labels = np.array([s.own_labels[0] if len(s.own_labels) == 1 else "" for s in samples])

    def count(members: np.ndarray) -> int:
        is_small = len({*patients[members]}) < policy.min_count
        return policy.min_count if is_small else int(members.sum())

    return tuple(sum(count(own & (labels == each)) for each in {*labels[own]}) for own in has.T)


def in_round_numbers(samples: Sequence[Sample], task: Task, step: int) -> list[Sample]:
    """Leaves out up to `step - 1` patients of each class, so that the rest is a multiple of it.

    The exact counts could be subtracted from a masked total, to show another site's.
    """
    patients, is_kept = _patient_numbers(samples), np.ones(len(samples), bool)
    for own in task.positives(task.encode_targets(samples)).T:
        having = np.unique(patients[own & is_kept])
        is_kept &= ~np.isin(patients, having[: len(having) % step])
    kept = [sample for sample, is_own in zip(samples, is_kept, strict=True) if is_own]
    return without_small_classes(kept, task, step)


def count_patients(samples: Sequence[Sample]) -> int:
    return len({*map(split_unit, samples)})


def _patient_numbers(samples: Sequence[Sample]) -> np.ndarray:
    return np.unique([split_unit(sample) for sample in samples], return_inverse=True)[1]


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
        raise DeclinedError(
            Rule.MIN_SUMMED_CLASS, f"a batch would hold only {settings.batch_size} images"
        )
    decay = settings.weight_decay * settings.learning_rate
    decay *= max(map(learner.learning_rate_factor, learner.shapes), default=1)
    if decay / (1 - settings.momentum * (settings.optimizer == "sgd")) > _MOST_DECAY:
        raise DeclinedError(
            Rule.MIN_SUMMED_CLASS,
            "the weight decay is so strong that an update would describe only the last few images",
        )


def summable(
    samples: Sequence[Sample], study: Study, policy: Policy, is_noised: bool
) -> list[Sample]:
    """The training images whose features may be summed.

    Enough noise hides a small class, and leaving it out would then give it away.
    """
    fewest = 1 if is_noised else policy.fewest_in_a_sum
    kept = set[Sample]()
    for fold in range(study.fold_count or 1):  # Each is a sum of its own.
        own = [case for case in samples if case.fold == fold]
        kept.update(own := without_small_classes(own, study.prediction_task, fewest))
        # A private study's size is checked once it has been paid for.
        if not study.is_private and (own or not study.fold_count or policy.min_summed_images > 1):
            check_summed(own, policy, "a fold's" if study.fold_count else "the")
    return [case for case in samples if case in kept]


def check_summed(samples: Sequence[Sample], policy: Policy, which: str = "the") -> None:
    if (images := len(images_of(samples))) < policy.min_summed_images:
        raise DeclinedError(Rule.MIN_SUMMED_IMAGES, f"{which} sums would hold {images} images")


def without_small_classes(samples: Sequence[Sample], task: Task, fewest: int) -> list[Sample]:
    """Leaves out the images of each class that has fewer patients than that.

    The site's own labels count too, or a study could merge a lone patient's into a large class.
    """
    groups = task.summed_sets(task.encode_targets(samples))
    own = sorted({label for sample in samples for label in sample.own_labels})
    if own:
        labels = [[label in sample.own_labels for label in own] for sample in samples]
        groups = np.column_stack([groups, labels])
    patients, is_kept = _patient_numbers(samples), np.ones(len(samples), bool)
    while small := [own for own in groups.T if 0 < len({*patients[own & is_kept]}) < fewest]:
        is_kept &= ~np.any(small, axis=0)
    return [sample for sample, is_own in zip(samples, is_kept, strict=True) if is_own]


def check_image_weights(weights: np.ndarray, policy: Policy) -> None:
    """Declines weights that would make the sum of products that of a few images alone."""
    levels, images = (each[::-1] for each in np.unique(weights, return_counts=True))
    mass = levels * images
    if mass[images.cumsum() < policy.min_summed_images].sum() > _MOST_SHARE * mass.sum():
        raise DeclinedError(
            Rule.MIN_SUMMED_IMAGES,
            "the classes' weights would make the sums describe only a few images",
        )


def headline(
    counts: Confusion, samples: Sequence[Sample], task: Task, policy: Policy, is_exact: bool
) -> dict[str, float]:
    """A site's own scores on `samples`. They are rounded unless the exact counts may leave too."""
    if count_patients(samples) < policy.min_count:
        return {}
    exact = task.scores(counts)
    if is_exact:
        return {name: round(exact[name], 6) for name in HEADLINE if exact[name] is not None}
    # A mean over classes would give away the score of a small one, once the others' are known.
    patients, members = _patient_numbers(samples), task.members(task.encode_targets(samples))
    is_large = [len({*patients[own]}) >= policy.min_count for own in members.T]
    means = task.scores(Confusion([cell for cell in counts.cells if is_large[cell[0]]]))
    told = means | {"accuracy": exact["accuracy"]}
    return {name: round(told[name], DECIMALS) for name in HEADLINE if told[name] is not None}
