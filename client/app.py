"""The Flower ClientApp. No exception passes it: Flower would send the text to the coordinator."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

import torch
from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedprompt.client.answers import evaluation, sums, survey, training
from fedprompt.client.data.dataset import UnreadableImageError
from fedprompt.client.data.labels import UnknownClassError
from fedprompt.client.gate.admission import Admitted, admit, admit_survey
from fedprompt.client.gate.policy import DeclinedError
from fedprompt.client.gate.release import Answer, release, release_survey
from fedprompt.client.inference import DivergedError
from fedprompt.client.secagg import keys
from fedprompt.client.site import Site, SiteError, failing_as
from fedprompt.common.errors import first_line, is_disk_full
from fedprompt.common.files.storage import Arrays
from fedprompt.common.queries.base import Query
from fedprompt.common.queries.evaluation import EvaluateQuery, ScoreQuery, SiteScoresQuery
from fedprompt.common.queries.greeting import CountQuery, HelloQuery, KeyQuery, KeyReply
from fedprompt.common.queries.sums import LeaveOutQuery, SumQuery
from fedprompt.common.queries.survey import SurveyQuery
from fedprompt.common.queries.training import TrainQuery
from fedprompt.common.settings.rules import MissingCapabilityError
from fedprompt.common.wire.messages import (
    PROTOCOL,
    Body,
    Declined,
    Failure,
    FailureReply,
    Rule,
    holds,
    pack,
    protocol_of,
    unpack,
)

LOG_NAME = "site.log"
LOG_MARK = " failed: "


def _offer_key(admitted: Admitted, query: KeyQuery, given: Arrays) -> Answer:
    with failing_as(Failure.STATE):
        needs_cover, exposed = admitted.overlap.needs_cover(), admitted.overlap.exposed
    offer = keys.offer_key(admitted.site, admitted.memory, query, needs_cover, exposed)
    return Answer(KeyReply(offer=offer), {})


ANSWERS: dict[type[Query], Callable[[Admitted, Any, Arrays], Answer]] = {
    HelloQuery: training.hello,
    CountQuery: training.hello,
    KeyQuery: _offer_key,
    TrainQuery: training.train,
    SumQuery: sums.sums,
    LeaveOutQuery: sums.leave_out,
    EvaluateQuery: evaluation.evaluate,
    ScoreQuery: evaluation.score,
    SiteScoresQuery: evaluation.site_scores,
}


def client_app(site_of: Callable[[Context], Site]) -> ClientApp:
    app = ClientApp()
    for register in (app.query(), app.train(), app.evaluate()):
        register(lambda message, context: _reply(message, site_of(context), context))
    return app


def _reply(message: Message, site: Site, context: Context) -> Message:
    """Whatever a phase asks, this is the only way in and out."""
    query = None
    kinds: list[type[Query]] = [*ANSWERS, SurveyQuery]
    kind = next((kind for kind in kinds if holds(message.content, kind)), HelloQuery)
    try:
        query, given = _receive(message, site, kind)
        if isinstance(query, SurveyQuery):
            reply = survey.survey(site, query, admit_survey(site, query))
            sent, unmasked = release_survey(site, query, reply), None
        else:
            admitted = admit(site, query, given, context.state)
            sent, unmasked = release(admitted, query, ANSWERS[kind](admitted, query, given))
        content = pack(sent.reply, sent.arrays)
        _audit(site, "out", query, sent.reply, sent.arrays, unmasked)
    except Exception as error:
        if getattr(error, "rule", None) != Rule.AWAITING_APPROVAL:
            _log(site, kind.__name__, error)
        if isinstance(error, UnreadableImageError):
            site.forget_data()
        body: Body = FailureReply(failure=_code(error))
        if isinstance(error, DeclinedError):
            body = Declined(site=site.name, rule=error.rule)
        try:
            _audit(site, "out", query, body, {})
        except SiteError:  # This one code is all that can leave without a line.
            body = FailureReply(failure=Failure.STATE)
        content = pack(body)
    return Message(content, reply_to=message)


def _receive(message: Message, site: Site, kind: type[Query]) -> tuple[Query, Arrays]:
    try:
        if (theirs := protocol_of(message.content)) != PROTOCOL:
            older = "this site" if isinstance(theirs, int) and theirs > PROTOCOL else "it"
            raise SiteError(Failure.PROTOCOL) from ValueError(
                f"the coordinator speaks protocol {theirs!r} and this site {PROTOCOL}. They must "
                f"run the same release: upgrade {older}"
            )
        with failing_as(Failure.BAD_REQUEST):
            query, given = unpack(message.content, kind)
    except Exception:
        _audit(site, "in", None, None, {})
        raise
    _audit(site, "in", query, query, given)
    return query, given


def _audit(
    site: Site,
    direction: Literal["in", "out"],
    query: Query | None,
    body: Body | None,
    arrays: Arrays,
    unmasked: Answer | None = None,
) -> None:
    if site.audit:
        with failing_as(Failure.STATE):
            before = (unmasked.reply, unmasked.arrays) if unmasked else None
            site.audit.record(direction, query, body, arrays, before)


def _code(error: Exception) -> Failure:
    if isinstance(error.__cause__, UnknownClassError):
        return Failure.CLASSES
    if isinstance(error.__cause__, MissingCapabilityError):
        return Failure(error.__cause__.missing.failure_code)
    if is_disk_full(error):
        return Failure.STATE  # Whatever it was doing, this may pass.
    if isinstance(error, SiteError):
        return error.failure
    if isinstance(error, UnreadableImageError):
        return Failure.DATA
    if isinstance(error, DivergedError):
        return Failure.DIVERGED
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return Failure.OUT_OF_MEMORY
    return Failure.INTERNAL


def _log(site: Site, task: str, error: Exception) -> None:
    cause = (error.__cause__ or error) if isinstance(error, SiteError) else error
    site.observer.note(f"{task}{LOG_MARK}{first_line(cause)}. See {site.state_folder / LOG_NAME}.")
    heading = f"{datetime.now(UTC):%FT%TZ} {task}{LOG_MARK}{first_line(cause)}"
    detail = "".join(
        f"  {line}\n" for line in "".join(traceback.format_exception(cause)).splitlines()
    )
    with suppress(OSError):  # A full disk may be the very failure that is being reported.
        site.state_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (site.state_folder / LOG_NAME).open("a", errors="backslashreplace") as log:
            log.write(f"{heading}\n{detail}")
