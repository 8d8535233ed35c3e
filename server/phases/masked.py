"""Counting, training and scoring in a masked study. Each gives what its plain form does."""

from collections.abc import Sequence

import numpy as np

from fedprompt.common.errors import listing
from fedprompt.common.files.storage import Arrays
from fedprompt.common.statistics.feature_sums import Shapes
from fedprompt.common.statistics.fixed_point import decode
from fedprompt.common.statistics.masked_update import UpdateSums
from fedprompt.common.tasks.scores import Confusion
from fedprompt.common.wire.messages import (
    MODEL_KINDS,
    EvaluateReply,
    EvaluateRequest,
    Hello,
    HelloRequest,
    ModelKind,
    TrainReply,
    TrainRequest,
)
from fedprompt.server.masking import masked_sum
from fedprompt.server.session import Session
from fedprompt.strategies.results import Evaluation, Training
from fedprompt.strategies.screening import Refusal, RefusedError, Update


def count(session: Session) -> None:
    """The phase that finds how many training images all sites have together, and of which class."""
    if session.roster.total_images is not None or session.study.given_model:
        return

    def screen(site: str, reply: Hello, arrays: Arrays) -> None:
        _require_shapes(arrays, {"counts": (2 + len(session.study.classes),)})

    found = masked_sum(session, "counting", HelloRequest(**session.heading()), {}, Hello, screen)
    offers = found.attempt.offers
    if shy := [site for site, offer in offers.items() if "counts" in offer.withholds]:
        outcome = "the pooled scores lack them"
        if not found.attempt.givers("counts"):
            outcome = "too few are left to hide among, so there will be no pooled scores"
        session.note(
            f"The policy withholds counts at {listing(shy)}: {outcome}. A site's policy can "
            "release its own scores with own_scores = true."
        )
    images, lacking, *counts = map(round, decode(found.totals["counts"]))
    session.roster.total_images, session.roster.total_counts = images, None if lacking else counts


def train(session: Session, number: int) -> Training:
    study, strategy = session.study, session.strategy
    measures = list(study.spec.measures)
    shapes = UpdateSums.shapes(strategy.model, len(measures))

    def screen(site: str, reply: TrainReply, arrays: Arrays) -> None:
        strategy.check_heading(number, site, reply)
        _require_shapes(arrays, shapes)

    vectors = strategy.begin_round(number)
    request = TrainRequest(**session.heading(), round=number, base_round=0, vectors=vectors)
    found = masked_sum(session, "training", request, strategy.model, TrainReply, screen)
    sums = UpdateSums.from_arrays({k: decode(v) for k, v in found.totals.items()}, measures)
    strategy.advance(sums.averaged(strategy.model), sums.batches / sums.examples)
    for site in found.replies:
        session.roster.members[site].accepted_round = number
    means = zip(measures, sums.measures.tolist(), strict=True)
    return Training(
        [Update(site, reply, {}) for site, reply in sorted(found.replies.items())],
        is_applied=True,
        upload_values=sum(value.size for value in strategy.model.values()),
        details={name: total / sites if sites else None for name, (total, sites) in means},
        digests=found.digests,
        summed_loss=None if study.is_private else float(sums.loss / sums.examples),
    )


def evaluate(
    session: Session, number: int, models: Sequence[ModelKind], is_test: bool
) -> Evaluation:
    classes = session.study.classes
    request = EvaluateRequest(
        **session.heading(),
        round=number,
        base_round=0,
        part="test" if is_test else "validation",
        classes=classes,
        models=tuple(models),
    )

    def screen(site: str, reply: EvaluateReply, arrays: Arrays) -> None:
        if reply.round != number:
            raise RefusedError(Refusal.STALE)
        _require_shapes(
            arrays, {"confusions": (len(models), *[session.study.prediction_task.groups] * 2)}
        )

    task = f"scoring {request.part} images"
    found = masked_sum(session, task, request, session.strategy.model, EvaluateReply, screen)
    pooled = {kind: Confusion([]) for kind in MODEL_KINDS}
    for kind, counts in zip(models, decode(found.totals["confusions"]), strict=True):
        cells = np.argwhere(counts > 0.5).tolist()
        pooled[kind] = Confusion(
            [(true, guess, round(counts[true, guess])) for true, guess in cells]
        )
    replies = dict(sorted(found.replies.items()))
    return Evaluation(replies, {}, pooled, found.attempt.givers("counts"))


def _require_shapes(arrays: Arrays, shapes: Shapes) -> None:
    if {name: array.shape for name, array in arrays.items()} != shapes:
        raise RefusedError(Refusal.WRONG_SHAPE)
