"""A site's reply once it is opened, and the checks that every one passes, whatever the method."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Generic

import numpy as np
from flwr.app import Message, RecordDict

from fedprompt.common.errors import InputError
from fedprompt.common.files.storage import Arrays
from fedprompt.common.queries.base import Contribution, Query
from fedprompt.common.queries.evaluation import EvaluateReply
from fedprompt.common.queries.training import TrainReply
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.wire.messages import (
    PROTOCOL,
    AnyBody,
    Body,
    Declined,
    Failure,
    FailureReply,
    Rule,
    holds,
    protocol_of,
    unpack,
)
from fedprompt.strategies.roster import Roster

DECLINED = "declined:"
UNDECIDED = DECLINED + Rule.AWAITING_APPROVAL
OVERLAP = DECLINED + Rule.OVERLAP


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
class SiteReply(Generic[AnyBody]):
    site: str
    reply: AnyBody
    # `None` under masking.
    own_arrays: Arrays | None
    # Under masking, the totals of all sites' summands.
    totals: Mapping[str, Real] = field(default_factory=dict)

    @property
    def is_masked(self) -> bool:
        return self.own_arrays is None

    @property
    def arrays(self) -> Arrays:
        if self.own_arrays is None:
            raise InputError(
                "secure_aggregation cannot be used with this method: the method's strategy needs "
                "each site's own update. Choose another method."
            )
        return self.own_arrays


Update = SiteReply[TrainReply]


class ScreenedMessage(Message):
    """A reply that has passed the checks, so that a strategy need not open it again."""

    def __init__(self, message: Message, opened: SiteReply[Any]) -> None:
        vars(self).update(vars(message))
        self.content, self.opened = RecordDict(), opened


def open_reply(
    message: Message | None, kind: type[AnyBody], is_masked: bool = False
) -> tuple[AnyBody, Arrays]:
    """Raises `RefusedError` unless it is a well-formed reply of that kind."""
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


def check_reply(query: Query, site: str, reply: Body, roster: Roster) -> None:
    """What can be checked of a masked reply too."""
    if isinstance(reply, Contribution) and query.study.is_private:
        if reply.epsilon is None:
            raise RefusedError(Refusal.NOT_PRIVATE)
        roster.members[site].has_spent(reply.epsilon)  # Whether or not the reply is of use.
    if isinstance(reply, EvaluateReply) and query.study.is_private:
        roster.members[site].has_spent(reply.epsilon)
    if any(getattr(reply, name) != value for name, value in query.echo().items()):
        raise RefusedError(Refusal.STALE)
    if isinstance(reply, Contribution) and reply.fingerprint != roster.fingerprint:
        raise RefusedError(Refusal.WRONG_BACKBONE)


def all_finite(arrays: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in arrays.values())
