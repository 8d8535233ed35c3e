"""The `probe` reference: a class-balanced linear classifier on all sites' frozen features, pooled.

No hospital could do this, which is why it is fitted here and by no site or strategy. The demo
also fits it to each site alone.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fedprompt.client import inference
from fedprompt.client.data.cohort import SiteParts, open_sites
from fedprompt.client.learners.base import Learner, new_learner, to_arrays
from fedprompt.client.task import TorchTask
from fedprompt.common.files.storage import Arrays
from fedprompt.common.observer import Observer
from fedprompt.common.settings.loading import amend
from fedprompt.common.tasks.scores import Confusion
from fedprompt.common.wire.messages import Part
from fedprompt.server.run_folder import RunFolder
from fedprompt.server.session import Session
from fedprompt.simulation.sites import open_encoder, open_learner

# Strongest first, so that it wins a tie.
PENALTIES = (100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001, 0.0001)
_WITHOUT_VALIDATION = 0.3
_ALONE_PENALTY = 0.03
_ITERATIONS = 200
_LEAST_DEVIATION = 1e-4


def run(session: Session) -> None:
    """The phase that makes the probe's model."""
    if session.completed is None:
        session.observer.working("fitting the probe")
        sites = open_sites(session.folder.path, session.study).values()
        session.strategy.model, penalty = fit(open_learner(session.info), sites, session.observer)
        session.strategy.load_state({}, {"penalty": penalty})
        session.commit(0)


def fit(learner: Learner, sites: Iterable[SiteParts], observer: Observer) -> tuple[Arrays, float]:
    """The model as `FixedLearner` takes it, and the penalty that it was fitted with."""
    held, chosen = list(sites), learner.settings.penalty

    def pooled(part: Part) -> tuple[Tensor, Tensor]:
        samples = [sample for parts in held for sample in parts[part]]
        batches = inference.batches(
            learner, samples, partial(observer.advanced, "fitting the probe")
        )
        features = torch.cat([learner.image_features(batch, None)[0] for batch in batches])
        return features, learner.task.target_tensor(samples).to(features.device)

    features, labels = pooled("train")
    mean, deviation = features.mean(0), features.std(0, correction=0).clamp(min=_LEAST_DEVIATION)

    def fitted(penalty: float) -> tuple[Tensor, Tensor]:
        weights, bias = _logistic((features - mean) / deviation, labels, learner.task, penalty)
        return weights / deviation, bias - (weights / deviation) @ mean

    if chosen != "auto" or not any(parts["validation"] for parts in held):
        penalty = _WITHOUT_VALIDATION if chosen == "auto" else chosen
        weights, bias = fitted(penalty)
    else:
        models, validation = {each: fitted(each) for each in PENALTIES}, pooled("validation")
        penalty = max(models, key=lambda each: _score(*models[each], *validation, learner.task))
        weights, bias = models[penalty]
    scale = learner.backbone.logit_scale
    return to_arrays({"weights": weights / scale, "bias": bias / scale}), penalty


def _logistic(
    features: Tensor, labels: Tensor, task: TorchTask, penalty: float
) -> tuple[Tensor, Tensor]:
    """Every class weighs the same in the loss, and the penalty is on the weights' squares."""
    classes, members = len(task.classes), task.members(labels.cpu().numpy())
    weights = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)
    sizes = features.new_tensor(members.sum(0))
    balance = task.balanced_weights(sizes)
    optimizer = torch.optim.LBFGS(
        [weights, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = task.weighted_loss(features @ weights.T + bias, labels, balance, math.inf)
        value = value + penalty / 2 * weights.square().sum()
        value.backward()
        return value.detach()

    optimizer.step(loss)
    return weights.detach(), bias.detach()


def _score(
    weights: Tensor, bias: Tensor, features: Tensor, labels: Tensor, task: TorchTask
) -> float:
    decisions = task.decisions((features @ weights.T + bias).cpu().numpy())
    statistic = task.confusion(labels.tolist(), decisions)
    return float(task.scores(statistic)["balanced_accuracy"] or 0)


@dataclass(frozen=True)
class SiteAlone:
    """The accuracy of a linear classifier on one site's frozen features, which are cached."""

    site: str
    train_images: int
    on_all_sites: float
    on_its_own: float | None


def score_sites_alone(folder: RunFolder, observer: Observer) -> list[SiteAlone]:
    """What each simulated site would have got without the others, on test images."""
    study = folder.info().study
    sites = open_sites(folder.path, study)
    linear = amend(study, {"method": "probe", "probe.penalty": _ALONE_PENALTY, "anchors": "text"})
    learner = new_learner(linear, open_encoder(study.backbone, study.compute), None)
    models = (fit(learner, [parts], observer)[0] for parts in sites.values())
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
        found.append(SiteAlone(site, len(parts["train"]), *scores))
    return found
