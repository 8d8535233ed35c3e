"""The one round of `oneshot`: gathers the sums, solves, and chooses on validation images."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from fedprompt.common.errors import RunError
from fedprompt.common.files.storage import Arrays
from fedprompt.common.queries.sums import MOMENTS, TEMPERATURES, LeaveOutQuery
from fedprompt.common.statistics import fixed_point
from fedprompt.common.statistics.discriminant import NEVER, ClassMeans
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.wire.messages import MOST_BYTES
from fedprompt.server.collect import collect
from fedprompt.server.phases.sums import Sums, class_means, collect_sums, private_frame
from fedprompt.server.phases.train import fetch_first_prompts, run_round
from fedprompt.server.records import Training
from fedprompt.server.session import Session, TooFewSitesError

SHRINKAGES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01)
# Where validation images cannot choose. Under privacy they do not: losses get no noise.
_USUAL_SHRINKAGE, _USUAL_TEMPERATURE = 1.0, 2.0
# A few hundred images choose badly by chance. So a shrinkage ten times off the usual one must lower
# the loss by this share, and one a hundred times off by four times that.
_MARGIN = 0.03
# With few images a class's text can know more than its mean. These are the weights that the
# zero-shot logits may get, if they lower the loss by that same share.
ZERO_SHOT_WEIGHTS = (0.0, 0.5, 1.0, 2.0)
_PRIVATE_SHRINKAGE, _PRIVATE_TEMPERATURE = 0.5, 2.0
# Of the commonest class's images in a private Gram matrix.
_PRIVATE_WEIGHT = 0.7


def run(session: Session) -> None:
    session.observer.started(session.study, session.completed or 0)
    if not session.completed:
        study = session.study
        fit = _fit_private if study.is_private else _fit_folds if study.fold_count else _fit
        run_round(session, 1, partial(fit, session))


def _class_weights(session: Session) -> Arrays:
    """An image weighs 1 / sqrt(its class's size), or the largest class would be the covariance."""
    study, roster, task = session.study, session.roster, session.study.prediction_task
    counts = [roster.total_counts, *(member.label_counts for member in roster.members.values())]
    told = [each for each in counts if each] or [[1] * len(study.classes)]
    sizes = task.covariance_sizes(np.maximum(np.sum(told, axis=0), 1))
    return _as_sent({"class_weights": np.sqrt(sizes.min() / sizes)})


def _fit(session: Session) -> Training:
    study, task, given = session.study, session.study.prediction_task, _class_weights(session)
    sums, class_weights = (
        collect_sums(session, "moments", given),
        given["class_weights"].astype("d"),
    )
    classes, chosen = class_means(session, sums), study.method_settings.shrinkage
    shrinkages = SHRINKAGES if chosen == "auto" else (chosen,)
    session.observer.working("solving")
    weights, bias = task.fit_lda(
        classes, sums.totals["gram"], class_weights, shrinkages, sums.widths
    )
    losses = _validation_losses(session, classes, weights, bias)
    # A covariance of fewer images than features needs more shrinkage.
    usual = max(_USUAL_SHRINKAGE, weights.shape[-1] / max(1, session.roster.images()))
    if is_validated := bool(losses.any()):
        best, column = choose(losses, shrinkages, usual)
        temperature = TEMPERATURES[column]
    else:
        best = int(abs(np.log(np.divide(shrinkages, usual))).argmin())
        temperature = _USUAL_TEMPERATURE
    model, text_weight = (weights[best] / temperature, bias[best] / temperature), 0.0
    if is_validated:
        model, text_weight = _add_zero_shot(session, classes, *model)
    details = {"shrinkage": shrinkages[best], "temperature": temperature, "chosen": is_validated}
    if study.leaves_one_out and len(sums.found.messages) > 1:
        _leave_each_out(session, sums, class_weights, shrinkages[best], text_weight * temperature)
    return _adopt(session, sums, *model, details | {"zero_shot_weight": text_weight})


def _add_zero_shot(
    session: Session, classes: ClassMeans, weights: Real, bias: Real
) -> tuple[tuple[Real, Real], float]:
    """The model with as much of the zero-shot classifier as validates best, and that weight."""
    text = fetch_first_prompts(session).get("weights", np.zeros(0))
    if text.shape != weights.shape or not text.any():
        return (weights, bias), 0.0
    mixed = np.array([weights + each * text for each in ZERO_SHOT_WEIGHTS])
    losses = _validation_losses(session, classes, mixed, np.array([bias] * len(mixed)))
    if not losses.any():
        return (weights, bias), 0.0
    best = int((losses.min(1) * (1 + _MARGIN * np.sign(ZERO_SHOT_WEIGHTS))).argmin())
    temperature = TEMPERATURES[int(losses[best].argmin())] if best else 1
    return (mixed[best] / temperature, bias / temperature), ZERO_SHOT_WEIGHTS[best]


def _fit_folds(session: Session) -> Training:
    """A model without each fold, and the final one of all.

    The shrinkage is not chosen by the scores: every patient is a test patient.
    """
    study, task, given = session.study, session.study.prediction_task, _class_weights(session)
    folds = [collect_sums(session, "moments", given, fold) for fold in range(study.fold_count)]
    if len({frozenset(each.found.messages) for each in folds}) > 1:
        refused = {site: why for each in folds for site, why in each.found.refused.items()}
        raise TooFewSitesError(
            "A site sent the sums of only some folds.", session.left_out(refused)
        )
    whole = _joined(folds)
    class_means(session, whole)
    chosen = study.method_settings.shrinkage
    shrinkage = _USUAL_SHRINKAGE if chosen == "auto" else chosen
    models = []
    for number, left_out in enumerate([*(each.totals for each in folds), {}], 1):
        session.observer.working(f"solving model {number} of {len(folds) + 1}")
        totals = {name: value - left_out.get(name, 0) for name, value in whole.totals.items()}
        classes = ClassMeans.of(totals["counts"], totals["sums"])
        if classes.present.sum() < 2:
            raise RunError(
                f"Without fold {number}, fewer than two classes are left to fit a model to. "
                "A cross-validation needs each class in two folds or more."
            )
        class_weights = given["class_weights"].astype("d")
        models.append(
            task.fit_lda(classes, totals["gram"], class_weights, [shrinkage], whole.widths)
        )
    weights, bias = (
        np.concatenate(each) / _USUAL_TEMPERATURE for each in zip(*models, strict=True)
    )
    session.strategy.load_state(_as_sent({"weights": weights, "bias": bias}), {})
    details = {"shrinkage": shrinkage, "temperature": _USUAL_TEMPERATURE, "chosen": False}
    training = _adopt(session, whole, weights[-1], bias[-1], details)
    return replace(training, upload_values=len(folds) * training.upload_values)


def _joined(folds: Sequence[Sums]) -> Sums:
    """As if each site had sent the sums of all its folds in one reply."""
    last = folds[-1]
    for site, message in last.found.messages.items():
        examples = sum(each.found.replies[site].examples for each in folds)
        reply = message.opened.reply.model_copy(update={"examples": examples})
        message.opened = replace(message.opened, reply=reply)
    return replace(
        last,
        totals={
            name: reduce(np.add, (each.totals[name] for each in folds)) for name in last.totals
        },
    )


def choose(
    losses: Real, shrinkages: Sequence[float], usual: float = _USUAL_SHRINKAGE
) -> tuple[int, int]:
    """The best row and column of `losses`, which are (shrinkages, temperatures)."""
    handicap = 1 + _MARGIN * np.log10(np.divide(shrinkages, usual)) ** 2
    best = int((losses.min(1) * handicap).argmin())
    return best, int(losses[best].argmin())


def _leave_each_out(
    session: Session, sums: Sums, class_weights: Real, shrinkage: float, zero_shot_weight: float
) -> None:
    """Keeps each site's test scores of a model without it, and of one of its own images alone."""
    weights, sites = class_weights.tolist(), list(sums.found.messages)
    query = LeaveOutQuery(
        **session.heading(),
        class_weights=weights,
        shrinkage=shrinkage,
        zero_shot_weight=zero_shot_weight,
    )
    totals = {name: fixed_point.encode(sums.totals[name]) for name in MOMENTS}
    found = collect(session, "leaving each site out", query, totals, sites=sites)
    gains = {site: reply.model_dump() for site, reply in found.replies.items()}
    session.strategy.load_state({}, {"joining": gains})


def _validation_losses(session: Session, classes: ClassMeans, weights: Real, bias: Real) -> Real:
    """A loss is steadier than an accuracy, which a few images of a rare class would decide."""
    fewest = classes.counts[classes.present].min()
    balance = classes.present * fewest / np.maximum(classes.counts, 1)
    at_once, losses = max(1, MOST_BYTES // 2 // (4 * weights[0].size)), []
    for start in range(0, len(weights), at_once):
        own = slice(start, start + at_once)
        given = {"weights": weights[own], "bias": bias[own], "class_weights": balance}
        if not (totals := collect_sums(session, "losses", _as_sent(given)).totals):
            return np.zeros(0)
        losses.append(totals["losses"])
    return np.concatenate(losses)


def _fit_private(session: Session) -> Training:
    """Common classes' images spend their budget on the covariance, and rare ones on their mean."""
    frame, task = private_frame(session), session.study.prediction_task
    sizes = task.covariance_sizes(np.maximum(frame.counts, 1))
    given = _as_sent({"class_weights": _PRIVATE_WEIGHT * (sizes / sizes.max()) ** 0.25})
    sums = collect_sums(session, "moments", given | frame.arrays())
    chosen = session.study.method_settings.shrinkage
    shrinkage = _PRIVATE_SHRINKAGE if chosen == "auto" else chosen
    (weights,), (bias,) = task.fit_lda(
        *(class_means(session, sums), sums.totals["gram"], given["class_weights"].astype("d")),
        *([shrinkage], sums.widths, float(sums.noise["gram"])),
    )
    weights = weights / _PRIVATE_TEMPERATURE / frame.radius
    bias = np.where(abs(bias) == -NEVER, bias, bias / _PRIVATE_TEMPERATURE - weights @ frame.centre)
    details = {"shrinkage": shrinkage, "temperature": _PRIVATE_TEMPERATURE, "chosen": False}
    return _adopt(session, sums, weights, bias, details)


def _adopt(
    session: Session, sums: Sums, weights: Real, bias: Real, details: dict[str, Any]
) -> Training:
    session.strategy.model = _as_sent({"weights": weights, "bias": bias})
    return Training(sums.found, details, sum(total.size for total in sums.totals.values()))


def _as_sent(arrays: dict[str, Real]) -> Arrays:
    return {name: value.astype(np.float32) for name, value in arrays.items()}
