"""What a simulation does before and after its rounds, with all sites' images at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from fedprompt.client.learners.base import Learner
from fedprompt.client.learners.registry import LEARNERS
from fedprompt.common.observer import Observer
from fedprompt.server.run_folder import Checkpoint, RunFolder, RunInfo
from fedprompt.simulation import base_to_novel, probe
from fedprompt.simulation.partitioning.dealing import open_data
from fedprompt.simulation.partitioning.splits import read_novel, read_splits
from fedprompt.simulation.sites import open_encoder, personal_prompts
from fedprompt.strategies.roster import Roster


@contextmanager
def around_the_rounds(folder: RunFolder, observer: Observer) -> Iterator[None]:
    info = folder.info()
    if info.study.method == "probe" and folder.checkpoint() is None:
        observer.working("fitting the probe")
        _fit_probe(folder, info, observer)
    yield
    summary = folder.summary()
    if summary and folder.lacks_novel_scores(summary):
        observer.working("scoring base and novel classes")
        folder.write_summary(summary | {"base_to_novel": _base_to_novel(folder, info, observer)})


def _learner(info: RunInfo) -> Learner:
    study = info.study
    return LEARNERS[study.method](study, open_encoder(study.backbone, study.compute), info.codebook)


def _fit_probe(folder: RunFolder, info: RunInfo, observer: Observer) -> None:
    """It becomes the model of round 0, from which the rounds go on as after any checkpoint."""
    sites = read_splits(folder.path, open_data(info.study))
    model, penalty = probe.fit(_learner(info), sites.values(), observer)
    folder.commit(info, Checkpoint(0, model, {}, Roster().state(), {}, {"penalty": penalty}, None))


def _base_to_novel(folder: RunFolder, info: RunInfo, observer: Observer) -> dict[str, object]:
    dataset, checkpoint = open_data(info.study), folder.checkpoint()
    assert checkpoint, "a run with a summary has a checkpoint"
    learner = _learner(info)
    sites, novel = read_splits(folder.path, dataset), read_novel(folder.path, dataset)
    members = Roster.from_state(checkpoint.roster).members
    personal = {
        site: personal_prompts(folder.path, info.id, checkpoint, site, learner) for site in members
    }
    shared, taking_part = learner.tensors(checkpoint.model), {site: sites[site] for site in members}
    return {
        part: base_to_novel.scores(
            learner,
            shared,
            personal,
            taking_part,
            novel,
            part,
            partial(observer.advanced, f"scoring base and novel {part} images"),
        )
        for part in ("validation", "test")
    }
