"""What each simulated site would have got without the others, for the demo's last lines."""

from dataclasses import dataclass

from fedprompt.client import inference
from fedprompt.client.data.cohort import open_sites
from fedprompt.client.learners.base import new_learner
from fedprompt.common.observer import Observer
from fedprompt.common.settings.loading import amend
from fedprompt.common.tasks.scores import Confusion
from fedprompt.server.run_folder import RunFolder
from fedprompt.simulation import probe
from fedprompt.simulation.sites import open_encoder

_PENALTY = 0.03


@dataclass(frozen=True)
class Alone:
    """The accuracy of a linear classifier on one site's frozen features, which are cached."""

    site: str
    train_images: int
    on_all_sites: float
    on_its_own: float | None


def alone(folder: RunFolder, observer: Observer) -> list[Alone]:
    """Scored on test images."""
    study = folder.info().study
    sites = open_sites(folder.path, study)
    linear = amend(study, {"method": "probe", "probe.penalty": _PENALTY, "anchors": "text"})
    learner = new_learner(linear, open_encoder(study.backbone, study.compute), None)
    models = (probe.fit(learner, [parts], observer)[0] for parts in sites.values())
    classifiers = [learner.classifier(learner.tensors(model), study.classes) for model in models]
    # For each site's images, each site's model.
    counts = [
        inference.confusions(learner, classifiers, parts["test"], study.classes, lambda *_: None)
        for parts in sites.values()
    ]
    found = []
    for index, (site, parts) in enumerate(sites.items()):
        everywhere = Confusion.total(each[index] for each in counts)
        scores = (learner.task.scores(c)["accuracy"] for c in (everywhere, counts[index][index]))
        found.append(Alone(site, len(parts["train"]), *scores))
    return found
