"""The base-to-novel protocol: each site's model on its own, on all base and on unseen classes.

It shows one site's images to another's model, so only a simulation can score it.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from statistics import fmean, harmonic_mean
from typing import Any

from fedprompt.client import inference
from fedprompt.client.data.cohort import Cohort, SiteParts
from fedprompt.client.data.dataset import Sample
from fedprompt.client.learners.base import Learner, Tensors
from fedprompt.common.observer import Advanced
from fedprompt.common.tasks.scores import BASE_TO_NOVEL
from fedprompt.common.wire.messages import Part
from fedprompt.server.session import Session
from fedprompt.simulation.sites import open_learner, personal_prompts

# The accuracy at each site, on all base images and on the novel ones.
_Accuracies = tuple[dict[str, float], float, float]


def run(session: Session) -> None:
    """The phase that adds these scores to the summary."""
    folder, info, observer = session.folder, session.info, session.observer
    summary, checkpoint = folder.summary(), folder.checkpoint()
    if not (summary and checkpoint and folder.lacks_novel_scores(summary)):
        return
    observer.working("scoring base and novel classes")
    learner = open_learner(info)
    dealt, novel = Cohort.read(folder.path).open(info.study)
    sites = {site: dealt[site] for site in sorted(session.roster.members)}
    personal = {s: personal_prompts(folder.path, info.id, checkpoint, s, learner) for s in sites}
    shared, found = learner.tensors(checkpoint.model), {}
    for part in ("validation", "test"):
        advanced = partial(observer.advanced, f"scoring base and novel {part} images")
        found[part] = scores(learner, shared, personal, sites, novel, part, advanced)
    folder.write_summary(summary | {"base_to_novel": found})


def scores(
    learner: Learner,
    shared: Tensors,
    personal: Mapping[str, Tensors],
    sites: Mapping[str, SiteParts],
    novel: SiteParts,
    part: Part,
    advanced: Advanced = lambda done, total: None,
) -> dict[str, Any]:
    """For the global and the personal models. `local` is a mean over the sites."""
    own = {site: parts[part] for site, parts in sites.items() if parts[part]}
    if not own or not novel[part]:
        return {kind: dict.fromkeys(BASE_TO_NOVEL) for kind in ("global", "personal")}
    differing = {s: p for s, p in personal.items() if s in own and not _are_equal(p, shared)}
    models = [shared, *differing.values()]
    of_shared, *others = _accuracies(learner, models, own, novel[part], advanced)
    of_sites = {site: of_shared for site in personal if site in own}
    return {
        "global": _means(dict.fromkeys(own, of_shared)),
        "personal": _means(of_sites | dict(zip(differing, others, strict=True))),
        "novel_images": len(novel[part]),
    }


def _accuracies(
    learner: Learner,
    models: Sequence[Tensors],
    own: Mapping[str, list[Sample]],
    novel: Sequence[Sample],
    advanced: Advanced,
) -> Iterator[_Accuracies]:
    study = learner.study
    base = [sample for samples in own.values() for sample in samples]

    def hits(samples: Sequence[Sample], classes: Sequence[str], before: int) -> list[list[bool]]:
        """For each model."""
        classifiers = [learner.classifier(prompts, classes) for prompts in models]
        found = inference.decisions(
            learner, classifiers, samples, lambda n, _: advanced(before + n, len(base) + len(novel))
        )
        return [[classes[n] == s.label for n, s in zip(f, samples, strict=True)] for f in found]

    of_base = hits(base, study.classes, 0)
    of_novel = hits(novel, study.all_classes[len(study.classes) :], len(base))
    for on_base, on_novel in zip(of_base, of_novel, strict=True):
        rest = iter(on_base)
        by_site = {site: fmean(islice(rest, len(samples))) for site, samples in own.items()}
        yield by_site, fmean(on_base), fmean(on_novel)


def _means(models: Mapping[str, _Accuracies]) -> dict[str, float]:
    local = fmean(by_site[site] for site, (by_site, _, _) in models.items())
    base = fmean(each[1] for each in models.values())
    novel = fmean(each[2] for each in models.values())
    hm = float(harmonic_mean([base, novel]))
    return dict(zip(BASE_TO_NOVEL, (local, base, novel, hm, (local + hm) / 2), strict=True))


def _are_equal(first: Tensors, second: Tensors) -> bool:
    return all(first[name].equal(second[name]) for name in first)
