"""Divides a reply of a masked study into what is added under a mask, what is clear, and the rest.

The rest is withheld. `docs/data-protection.md` has the same division as a table.
"""

import math

import numpy as np

from fedprompt.client.gate import disclosure
from fedprompt.client.gate.admission import Admitted
from fedprompt.client.site import SiteError
from fedprompt.common.files.storage import Arrays
from fedprompt.common.statistics import fixed_point
from fedprompt.common.statistics.fixed_point import Real, Whole
from fedprompt.common.statistics.masked_update import UpdateSums, by_row
from fedprompt.common.wire.masking import CHECK, Attempt
from fedprompt.common.wire.messages import (
    Body,
    EvaluateReply,
    EvaluateRequest,
    Failure,
    Hello,
    Report,
    Request,
    ScoreReply,
    SumReply,
    TrainReply,
)


def clear_part(admitted: Admitted, body: Body) -> Body:
    policy, task = admitted.site.policy, admitted.learner.task
    withheld: dict[str, object] = {}
    if isinstance(body, Hello):
        withheld = {"train_images": 0, "label_counts": None}
    elif isinstance(body, TrainReply):
        report = Report(codebook_digest=body.report.codebook_digest)
        withheld = {"examples": 0, "loss": None, "report": report}
    elif isinstance(body, SumReply):
        withheld = {"examples": 0}
    elif isinstance(body, ScoreReply):
        withheld = {"own": body.own if policy.own_scores else None}
    elif isinstance(body, EvaluateReply):
        counted = {
            k: disclosure.headline(body.statistic(k), task, policy) for k in body.confusions or ()
        }
        scores = {kind: own for kind, own in (body.scores | counted).items() if own}
        withheld = {"confusions": None, "scores": scores if policy.own_scores else {}}
    if getattr(body, "epsilon", None) is not None:  # The exact one follows from the site's size.
        withheld["epsilon"] = admitted.learner.study.privacy.epsilon
    return body.model_copy(update=withheld)


def summands(
    admitted: Admitted, request: Request, attempt: Attempt, given: Arrays, body: Body, sent: Arrays
) -> dict[str, Whole]:
    """The coordinator cannot check them, so this does: their range, and that they are finite."""
    gives_counts = admitted.site.name in attempt.givers("counts")
    values: dict[str, Real]
    if isinstance(body, Hello):
        is_told = gives_counts or request.study.needs_label_counts
        counts = body.label_counts if is_told else None
        zeros = [0] * len(body.classes)
        values = {
            "counts": np.array([body.train_images, counts is None, *(counts or zeros)], float)
        }
    elif isinstance(body, TrainReply):
        values = _update(admitted, given, body, sent).arrays()
    elif isinstance(body, EvaluateReply) and isinstance(request, EvaluateRequest):
        confusions = np.zeros((len(request.models), *[admitted.learner.task.groups] * 2))
        for own, kind in zip(confusions, request.models, strict=True):
            for true, guess, count in body.statistic(kind).cells if gives_counts else ():
                own[true, guess] = count
        values = {"confusions": confusions}
    else:
        values = {name: fixed_point.decode(value) for name, value in sent.items()}
    values[CHECK] = np.ones(1)
    try:
        return {name: fixed_point.encode(v, len(attempt.offers)) for name, v in values.items()}
    except OverflowError as error:
        raise SiteError(Failure.DIVERGED) from error


def _update(admitted: Admitted, start: Arrays, reply: TrainReply, sent: Arrays) -> UpdateSums:
    learner, study, examples = admitted.learner, admitted.learner.study, reply.examples
    if sent.keys() != start.keys():
        raise SiteError(Failure.INTERNAL) from ValueError("the update lacks some of the prompts")
    weights = learner.row_weights(examples, admitted.told_counts())
    moves = {
        name: by_row(weights[name], value.ndim) * (value.astype(float) - start[name])
        for name, value in sent.items()
    }
    batches = math.ceil(examples / study.training.batch_size_for(examples))
    scores = reply.report.scores
    told = [(scores.get(name, 0), name in scores) for name in study.spec.measures]
    loss = examples * (reply.loss or 0)
    return UpdateSums(moves, weights, examples, examples * batches, loss, np.array(told, float))
