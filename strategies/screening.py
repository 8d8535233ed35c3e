"""The checks that every reply passes, whatever the method."""

import math
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from flwr.app import Message

from fedprompt.common.files.storage import Arrays
from fedprompt.common.tasks.base import Task
from fedprompt.common.wire.messages import (
    MODEL_KINDS,
    PROTOCOL,
    AnyBody,
    Declined,
    EvaluateReply,
    Failure,
    FailureReply,
    Rule,
    TrainReply,
    holds,
    protocol_of,
    unpack,
)

DECLINED = "declined:"
UNDECIDED = DECLINED + Rule.AWAITING_APPROVAL


class Refusal(StrEnum):
    NO_REPLY = "no-reply"
    NOT_CONNECTED = "not-connected"
    MALFORMED = "malformed"
    STALE = "stale"
    NOT_FINITE = "not-finite"
    WRONG_SHAPE = "wrong-shape"
    NO_SAMPLES = "no-samples"
    WRONG_BACKBONE = "wrong-backbone"
    WRONG_CLASSES = "wrong-classes"
    WRONG_PROTOCOL = "wrong-protocol"
    WRONG_CODEBOOK = "wrong-codebook"
    WRONG_DRAW = "wrong-draw"
    WRONG_NAME = "wrong-name"
    NOT_PRIVATE = "not-private"


class RefusedError(Exception):
    def __init__(self, cause: Refusal | Failure | Declined) -> None:
        self.reason = DECLINED + cause.rule if isinstance(cause, Declined) else cause.value
        self.site = cause.site if isinstance(cause, Declined) else None
        super().__init__(self.reason)


@dataclass(frozen=True)
class Update:
    site: str
    reply: TrainReply
    arrays: Arrays


def opened(
    message: Message | None, kind: type[AnyBody], is_masked: bool = False
) -> tuple[AnyBody, Arrays]:
    if message is None:
        raise RefusedError(Refusal.NO_REPLY)
    if message.has_error():
        raise RefusedError(Failure.INTERNAL)
    if protocol_of(message.content) not in (None, PROTOCOL):
        raise RefusedError(Refusal.WRONG_PROTOCOL)
    try:
        if holds(message.content, FailureReply):
            raise RefusedError(unpack(message.content, FailureReply)[0].failure)
        if holds(message.content, Declined):
            raise RefusedError(unpack(message.content, Declined)[0])
        return unpack(message.content, kind, is_masked)
    except ValueError as error:
        raise RefusedError(Refusal.MALFORMED) from error


def check_update(update: Update, model: Arrays) -> None:
    reply, report = update.reply, update.reply.report
    if reply.examples == 0:
        raise RefusedError(Refusal.NO_SAMPLES)
    if _shapes(update.arrays) != _shapes(model):
        raise RefusedError(Refusal.WRONG_SHAPE)
    numbers = [reply.loss or 0, *report.scores.values()]
    numbers += [value for vector in report.vectors.values() for value in vector]
    if not all(map(math.isfinite, numbers)) or not all_finite(update.arrays):
        raise RefusedError(Refusal.NOT_FINITE)


def check_evaluation(reply: EvaluateReply, server_round: int, task: Task) -> None:
    if reply.round != server_round:
        raise RefusedError(Refusal.STALE)
    if not all(task.fits(reply.statistic(kind)) for kind in MODEL_KINDS):
        raise RefusedError(Refusal.WRONG_CLASSES)


def all_finite(arrays: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in arrays.values())


def _shapes(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}
