"""Says where simulations will run, about how long they will take, and what would shorten that."""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from fedprompt.client.data.dataset import Sample, images_of, labelled_images
from fedprompt.client.learners.base import Learner, new_learner
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.timing import StepTimes, time_steps
from fedprompt.client.training import IMAGES_A_STEP
from fedprompt.common.errors import counted
from fedprompt.common.observer import Observer
from fedprompt.common.settings.study import DEFAULT_BACKBONE, Study
from fedprompt.common.wire.messages import Part
from fedprompt.simulation.preparation import Plan
from fedprompt.simulation.runtime.resources import Machine, resources_for
from fedprompt.simulation.sites import open_encoder

_LONG_SECONDS = 3600
# Ray and its workers, until they have loaded their libraries and the backbone.
_START_SECONDS = 30
# What a request to a site costs besides its images.
_REQUEST_SECONDS = 0.01
_FEW_SITES = 10
# So many images are looked up in the cache, to tell what share of all it holds.
_LOOKED_UP = 24


@dataclass(frozen=True)
class Work:
    """In seconds of one worker, but for `waited`, which counts the others' idle time too."""

    busy: float
    waited: float
    # The frozen pass of the images that the cache lacks and has room for. Runs share it.
    filling: float
    cache_gb: float
    is_full: bool


def announce(
    runs: Sequence[tuple[Plan, int]], observer: Observer, may_skip_ray: bool = False
) -> int | None:
    """Notes the device and the expected time. `runs` has each plan with its finished rounds.

    If the work is better done in this process and `may_skip_ray`, it returns with how many threads.
    """
    if not runs:
        return None
    observer.working("timing a step")
    study = runs[0][0].info.study
    resources = resources_for(study, len(runs[0][0].sites), [Machine.here(study.compute)])
    threads, timings, works = torch.get_num_threads(), {}, []
    torch.set_num_threads(resources.threads)
    try:
        for plan, completed in runs:
            own = plan.info.study
            encoder = open_encoder(own.backbone, own.compute)
            learner = new_learner(own, ImageEncoder(encoder.backbone), plan.info.codebook)
            if (kind := own.model_copy(update={"seed": 0})) not in timings:
                timings[kind] = time_steps(learner, _images(plan, "train"))
            share = _cached_share(learner, encoder, _images(plan, "train", "validation", "test"))
            works.append(
                estimate_work(plan, learner, timings[kind], completed, share, resources.workers)
            )
    finally:
        torch.set_num_threads(threads)
    if may_skip_ray and _is_over_before_ray_starts(*runs[0], works[0]):
        observer.note(
            f"It runs on {encoder.backbone.device}, in this process with "
            f"{counted(resources.threads, 'thread')}. Judging by one timed step, it will take "
            "under a minute."
        )
        return resources.threads
    seconds = _START_SECONDS + total_seconds(works, resources.workers)
    where = "On this machine alone, without the cluster" if study.compute.ray_address else "It runs"
    workers = f"{counted(resources.workers, 'worker')} of {counted(resources.threads, 'thread')}"
    observer.note(
        f"{where} on {encoder.backbone.device}, {workers}. Judging by one timed step, it will "
        f"take {_approximately(seconds)}."
    )
    if seconds > _LONG_SECONDS:
        on_cpu = encoder.backbone.device.kind == "cpu"
        observer.note(f"To shorten it: {'; '.join(suggest_speedups(study, works, on_cpu))}.")
    return None


def _is_over_before_ray_starts(plan: Plan, completed: int, work: Work) -> bool:
    """Whoever asks for a cluster, several workers or many sites gets Ray all the same."""
    study, sites = plan.info.study, len(plan.sites)
    if study.compute.ray_address or (study.compute.workers or 1) > 1 or sites > _FEW_SITES:
        return False
    requests = 2 * (sites + (study.rounds - completed) * study.sites_per_round(sites))
    return work.busy + work.filling + requests * _REQUEST_SECONDS < _START_SECONDS / 2


def estimate_work(
    plan: Plan, learner: Learner, times: StepTimes, completed: int, cached: float, workers: int
) -> Work:
    """The work that is left after `completed` rounds, if `cached` of the images are cached."""
    study, training, sites = plan.info.study, plan.info.study.training, plan.sites.values()
    rounds, is_full = study.rounds - completed, learner.prompt_mode == "full"
    invited = study.sites_per_round(len(sites)) / len(sites)
    views = min(training.views, max(1, round(rounds * invited * training.epochs)))
    trained = 0 if study.method == "zeroshot" else len(_images(plan, "train")) * views
    held = trained + len(_images(plan, "validation"))
    entry_gb = learner.encoder.entry_bytes(learner.need) / 1e9
    fitting = min(1.0, study.compute.cache_gb / (max(1, held) * entry_gb))
    missed = 0 if is_full else (1 - fitting) * times.frozen_image

    def training_seconds(cases: Sequence[Sample]) -> float:
        steps = training.batches_for(len(cases))
        images = sum(min(len(case.images) or 1, IMAGES_A_STEP) for case in cases)
        epoch = steps * times.text_step + images * (times.trained_image + missed)
        return training.epochs * epoch * learner.study.spec.trains

    def scoring_seconds(part: Part, more: float) -> list[float]:
        """A global and a personal model."""
        return [
            times.text_step + len(images_of(s[part])) * (2 * times.scored_image + more)
            for s in sites
        ]

    panel = min(1.0, study.validation_sites / len(sites))
    steps = [
        (rounds, invited, [training_seconds(site["train"]) for site in sites]),
        (math.ceil(rounds / study.validation_period), panel, scoring_seconds("validation", missed)),
        (1, 1, scoring_seconds("test", times.read_image + (1 - cached) * times.frozen_image)),
    ]
    busy = sum(repeats * share * sum(each) for repeats, share, each in steps)
    waited = sum(repeats * share * _longest_queue(each, workers) for repeats, share, each in steps)
    if study.partition.novel_classes:
        novel = len(plan.novel["validation"]) + len(plan.novel["test"])
        scored = (novel + len(_images(plan, "validation", "test"))) * (1 + len(sites))
        after = scored * times.scored_image + novel * (1 - cached) * times.frozen_image
        busy, waited = busy + after, waited + after / workers
    filling = 0 if is_full else held * max(0, fitting - cached) * times.frozen_image
    reading = held * times.read_image
    return Work(
        busy + reading, waited + reading, filling, 0 if is_full else held * entry_gb, is_full
    )


def total_seconds(works: Sequence[Work], workers: int) -> float:
    """As many runs as workers go side by side. Fewer have their sites spread over the workers."""
    filling = max(work.filling for work in works) / workers
    if len(works) >= workers:
        return filling + _longest_queue((work.busy for work in works), workers)
    return filling + sum(work.waited for work in works)


def suggest_speedups(study: Study, works: Sequence[Work], on_cpu: bool) -> list[str]:
    needed = math.ceil(1.05 * max(work.cache_gb for work in works))
    advice = {
        f"--backbone {DEFAULT_BACKBONE}, which needs a quarter of the work and of the cache": (
            study.backbone.model == "ViT-B-16:openai"
        ),
        f"--set compute.cache_gb={needed}, if the disk has room, to run each image once": (
            max(work.cache_gb for work in works) > study.compute.cache_gb
        ),
        "--set backbone.prompt_mode=read-only": any(work.is_full for work in works),
        "fewer --rounds": study.rounds > 1,
        "--set partition.max_train_images=N for a trial": True,
        "a GPU": on_cpu,
    }
    return [remedy for remedy, helps in advice.items() if helps]


def _approximately(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * size:
            count = seconds / size
            return f"about {count:.{1 if count < 10 and unit != 'minutes' else 0}f} {unit}"
    return "about a minute"


def _longest_queue(seconds: Iterable[float], workers: int) -> float:
    """Each task, the longest first, goes to the worker that is free first."""
    queues = [0.0] * workers
    for task in sorted(seconds, reverse=True):
        heapq.heapreplace(queues, queues[0] + task)
    return max(queues)


def _images(plan: Plan, *parts: Part) -> list[Sample]:
    return labelled_images(
        case for site in plan.sites.values() for part in parts for case in site[part]
    )


def _cached_share(learner: Learner, encoder: ImageEncoder, images: Sequence[Sample]) -> float:
    some = images[:: math.ceil(len(images) / _LOOKED_UP)]
    return sum(encoder.is_cached(sample, learner.need) for sample in some) / len(some)
