"""Times a learner's steps, to tell how long a study will take."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import torch

from fedprompt.client import inference
from fedprompt.client.data.dataset import Sample
from fedprompt.client.learners.base import Batch, Learner, LocalState, Received
from fedprompt.client.privacy.gradients import clipped_sum
from fedprompt.client.training import backward

# A step of more images than this is worked out from a smaller one. A GPU needs them to be busy.
_TIMED_IMAGES = {"cpu": 32, "cuda": 64}
_TIMED_FULL_IMAGES = {"cpu": 2, "cuda": 16}


@dataclass(frozen=True)
class StepTimes:
    """Seconds for each kind of work. All but the first two take the frozen pass as done."""

    frozen_image: float
    read_image: float
    text_step: float
    trained_image: float
    scored_image: float


def time_steps(learner: Learner, samples: Sequence[Sample]) -> StepTimes:
    """Times a few steps, and keeps nothing of them. `learner`'s encoder must have no cache."""
    encoder, study, kind = learner.encoder, learner.study, learner.backbone.device.kind
    few = list(islice(cycle(samples), encoder.pass_size))
    most = (_TIMED_FULL_IMAGES if learner.prompt_mode == "full" else _TIMED_IMAGES)[kind]
    # The same few images over and over, whose frozen pass the encoder remembers.
    images = list(islice(cycle(few), min(study.training.batch_size, most)))
    classes, prompts = len(study.classes), learner.first_prompts()
    vectors = {"prior": [1 / classes] * classes, "counts": [1.0] * classes}
    received = Received(prompts, () if study.is_private else [1] * classes, 1, vectors)
    begun = learner.begin(None, received)
    state = LocalState(
        {k: v.clone().requires_grad_() for k, v in begun.prompts.items()}, begun.memory
    )
    batch = Batch(images, learner.task.target_tensor(images).to(kind))

    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        if kind == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def text_step() -> None:
        encoded = learner.encode_prompts(state.prompts).values()
        torch.stack([value.sum() for value in encoded]).sum().backward()

    def step() -> None:
        (clipped_sum if study.is_private else backward)(learner, state, batch, received)

    read = seconds(lambda: [learner.backbone.preprocess(s.decode()) for s in few]) / len(few)
    text = trained = 0.0
    classifier = learner.classifier(begun.prompts, study.classes)

    def score() -> None:
        inference.decisions(learner, [classifier], images)

    # The first of each also lays out the weights.
    frozen = min(seconds(lambda: encoder.frozen_pass(few, learner.need)) for _ in range(2))
    frozen *= getattr(learner.need, "views", 1) / len(few)
    score()
    if learner.study.spec.trains:
        step()
        text = seconds(text_step)
        trained = max(0, seconds(step) - text) / len(images)
    return StepTimes(frozen, read, text, trained, seconds(score) / len(images))
