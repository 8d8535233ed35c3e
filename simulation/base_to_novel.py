"""The base-to-novel protocol: each site's model on its own, on all base and on unseen classes.

It shows one site's images to another's model, so only a simulation can score it.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean, harmonic_mean
from typing import Any

from fedprompt.client import inference
from fedprompt.client.data.dataset import Sample
from fedprompt.client.learners.base import Learner, Tensors
from fedprompt.common.messages import Part
from fedprompt.common.metrics import BASE_TO_NOVEL
from fedprompt.simulation.partition import SiteParts

# The accuracy at each site, on all base images and on the novel ones.
_Accuracies = tuple[dict[str, float], float, float]


def scores(
    learner: Learner,
    shared: Tensors,
    personal: Mapping[str, Tensors],
    sites: Mapping[str, SiteParts],
    novel: SiteParts,
    part: Part,
) -> dict[str, Any]:
    """For the global and the personal models. `local` is a mean over the sites."""
    own = {site: parts[part] for site, parts in sites.items() if parts[part]}
    if not own or not novel[part]:
        return {kind: dict.fromkeys(BASE_TO_NOVEL) for kind in ("global", "personal")}
    of_shared = _accuracies(learner, shared, own, novel[part])
    of_sites = {
        site: of_shared
        if _are_equal(prompts, shared)
        else _accuracies(learner, prompts, own, novel[part])
        for site, prompts in personal.items()
        if site in own
    }
    return {
        "global": _means(dict.fromkeys(own, of_shared)),
        "personal": _means(of_sites),
        "novel_images": len(novel[part]),
    }


def _accuracies(
    learner: Learner, prompts: Tensors, own: Mapping[str, list[Sample]], novel: Sequence[Sample]
) -> _Accuracies:
    study = learner.study
    base = [sample for samples in own.values() for sample in samples]
    hits = iter(_hits(learner, prompts, base, study.classes))
    by_site = {site: [next(hits) for _ in samples] for site, samples in own.items()}
    return (
        {site: fmean(right) for site, right in by_site.items()},
        sum(map(sum, by_site.values())) / len(base),
        fmean(_hits(learner, prompts, novel, study.all_classes[len(study.classes) :])),
    )


def _hits(
    learner: Learner, prompts: Tensors, samples: Sequence[Sample], classes: Sequence[str]
) -> list[bool]:
    batches = inference.batch_logits(learner.classifier(prompts, classes), samples)
    guesses = [classes[number] for logits in batches for number in logits.argmax(1).tolist()]
    return [guess == sample.label for guess, sample in zip(guesses, samples, strict=True)]


def _means(models: Mapping[str, _Accuracies]) -> dict[str, float]:
    local = fmean(by_site[site] for site, (by_site, _, _) in models.items())
    base = fmean(each[1] for each in models.values())
    novel = fmean(each[2] for each in models.values())
    hm = float(harmonic_mean([base, novel]))
    return dict(zip(BASE_TO_NOVEL, (local, base, novel, hm, (local + hm) / 2), strict=True))


def _are_equal(first: Tensors, second: Tensors) -> bool:
    return all(first[name].equal(second[name]) for name in first)
