"""The one round of `oneshot`: gathers the sums, solves, and chooses on validation images."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from flwr.app import Message, MessageType

from fedprompt.common.files.storage import Arrays
from fedprompt.common.settings.study import RobustSettings
from fedprompt.common.statistics.discriminant import NEVER, ClassMeans, discriminants
from fedprompt.common.statistics.feature_sums import TEMPERATURES
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.wire.messages import (
    MOST_BYTES,
    JoiningReply,
    JoiningRequest,
    TrainReply,
    pack,
)
from fedprompt.server import records
from fedprompt.server.phases.gathering import Sums, class_means, gather, private_frame
from fedprompt.server.phases.scoring import validate
from fedprompt.server.session import Session
from fedprompt.strategies.results import Training
from fedprompt.strategies.screening import RefusedError, Update, opened

SHRINKAGES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01)
# Where validation images cannot choose. Under privacy they may not, since they get no noise.
_USUAL_SHRINKAGE, _USUAL_TEMPERATURE = 1.0, 2.0
# A few hundred images choose badly by chance. So a shrinkage ten times off the usual one must lower
# the loss by this share, and one a hundred times off by four times that.
_MARGIN = 0.03
_PRIVATE_SHRINKAGE, _PRIVATE_TEMPERATURE = 0.5, 2.0
# Of the commonest class's images in a private Gram matrix.
_PRIVATE_WEIGHT = 0.7


def run(session: Session) -> None:
    session.observer.started(session.study, session.completed or 0)
    if session.completed:
        return
    start, traffic = time.monotonic(), session.exchange.traffic.copy()
    if session.study.robust != RobustSettings():
        session.note("The settings under [robust] do not apply: oneshot adds up all sums.")
    solve = _private if session.study.is_private else _plain
    gathered, weights, bias, details = solve(session)
    session.strategy.model = _as_sent({"weights": weights, "bias": bias})
    validation = validate(session, 1, ["global", "personal"])
    training = _as_a_round(gathered, details)
    record = records.round_record(session, 1, training, validation, time.monotonic() - start)
    record |= session.exchange.traffic - traffic
    session.commit(1, record)
    session.observer.round_finished(record)


def _plain(session: Session) -> tuple[Sums, Real, Real, dict[str, Any]]:
    """An image weighs 1 / sqrt(its class's size), or the largest class would be the covariance."""
    counts = (
        session.roster.total_counts,
        *(m.label_counts for m in session.roster.members.values()),
    )
    told = [each for each in counts if each]
    sizes = np.maximum(np.sum(told or [[1] * len(session.study.classes)], axis=0), 1)
    task = session.study.prediction_task
    sizes = np.ones(task.groups) if task.is_multi else sizes
    asked = _as_sent({"class_weights": np.sqrt(sizes.min() / sizes)})
    gathered = gather(session, "moments", asked)
    classes = class_means(session, gathered, 0)
    chosen = session.study.method_settings.shrinkage
    shrinkages = SHRINKAGES if chosen == "auto" else (chosen,)
    session.observer.working("solving")
    class_weights = asked["class_weights"].astype(np.float64)
    weights, bias = classes.solved(
        task, gathered["gram"], class_weights, shrinkages, gathered.widths
    )
    losses = _losses(session, classes, weights, bias)
    if is_validated := bool(losses.any()):
        best, warmth = choice(losses, shrinkages)
        temperature = TEMPERATURES[warmth]
    else:
        best = shrinkages.index(_USUAL_SHRINKAGE) if chosen == "auto" else 0
        temperature = _USUAL_TEMPERATURE
    details = {"shrinkage": shrinkages[best], "temperature": temperature, "chosen": is_validated}
    if session.study.leaves_one_out and len(gathered.replies) > 1:
        gains = _gains(session, gathered, class_weights, shrinkages[best])
        session.strategy.load_state({}, {"joining": gains})
    return gathered, weights[best] / temperature, bias[best] / temperature, details


def choice(losses: Real, shrinkages: Sequence[float]) -> tuple[int, int]:
    """The row and the column of `losses`, which are by shrinkage and temperature."""
    doubt = 1 + _MARGIN * np.log10(np.divide(shrinkages, _USUAL_SHRINKAGE)) ** 2
    best = int((losses.min(1) * doubt).argmin())
    return best, int(losses[best].argmin())


def _gains(
    session: Session, gathered: Sums, class_weights: Real, shrinkage: float
) -> dict[str, Any]:
    """Each site's test scores of a model without it, and of one of its own images alone."""
    request = JoiningRequest(
        **session.heading(), class_weights=class_weights.tolist(), shrinkage=shrinkage
    )
    content, nodes = pack(request, gathered.totals), session.roster.nodes
    sites, gains = [site for site in gathered.replies if site in nodes], {}
    messages = [Message(content, nodes[site], MessageType.QUERY) for site in sites]
    for site, reply in session.ask("leaving each site out", sites, messages).items():
        with suppress(RefusedError):
            gains[site] = opened(reply, JoiningReply)[0].model_dump()
    return gains


def _losses(session: Session, classes: ClassMeans, weights: Real, bias: Real) -> Real:
    """A loss is steadier than an accuracy, which a few images of a rare class would decide."""
    fewest = classes.counts[classes.present].min()
    balance = classes.present * fewest / np.maximum(classes.counts, 1)
    at_once, losses = max(1, MOST_BYTES // 2 // (4 * weights[0].size)), []
    for start in range(0, len(weights), at_once):
        own = slice(start, start + at_once)
        asked = {"weights": weights[own], "bias": bias[own], "class_weights": balance}
        answers = gather(session, "losses", _as_sent(asked), needed=0)
        if not answers.replies:
            return np.zeros(0)
        losses.append(answers["losses"])
    return np.concatenate(losses)


def _private(session: Session) -> tuple[Sums, Real, Real, dict[str, Any]]:
    """Common classes' images spend their budget on the covariance, and rare ones on their mean."""
    frame = private_frame(session)
    sizes = np.maximum(frame.counts, 1)
    asked = _as_sent({"class_weights": _PRIVATE_WEIGHT * (sizes / sizes.max()) ** 0.25})
    gathered = gather(session, "moments", asked | frame.arrays())
    class_weights = asked["class_weights"].astype(np.float64)
    classes = class_means(session, gathered, gathered.noise / np.sqrt(1 - class_weights**2))
    chosen = session.study.method_settings.shrinkage
    shrinkage = _PRIVATE_SHRINKAGE if chosen == "auto" else chosen
    found = discriminants(
        classes, gathered["gram"], class_weights, [shrinkage], gathered.widths, gathered.noise
    )
    weights, bias = (each[0] / _PRIVATE_TEMPERATURE for each in found)
    weights = weights / frame.radius
    details = {"shrinkage": shrinkage, "temperature": _PRIVATE_TEMPERATURE, "chosen": False}
    return (
        gathered,
        weights,
        np.where(classes.present, bias - weights @ frame.centre, NEVER),
        details,
    )


def _as_sent(arrays: dict[str, Real]) -> Arrays:
    return {name: value.astype(np.float32) for name, value in arrays.items()}


def _as_a_round(gathered: Sums, details: dict[str, Any]) -> Training:
    updates = []
    for site, reply in sorted(gathered.replies.items()):
        told = {"fingerprint": reply.fingerprint, "examples": reply.examples}
        updates.append(Update(site, TrainReply(round=1, loss=None, **told), {}))
    values = sum(total.size for total in gathered.totals.values())
    return Training(updates, gathered.refused, True, (), values, details, gathered.digests)
