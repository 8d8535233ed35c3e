"""The Flower ClientApp. No exception passes it: Flower would send the text to the coordinator."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

import torch
from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedprompt.client import answers, joining, score_answers, sum_answers
from fedprompt.client.data.dataset import UnreadableImageError
from fedprompt.client.data.labels import UnknownClassError
from fedprompt.client.gate.admission import Admitted, admit, release
from fedprompt.client.gate.audit_log import Unmasked
from fedprompt.client.gate.policy import DeclinedError
from fedprompt.client.inference import DivergedError
from fedprompt.client.secagg import keys, sealing
from fedprompt.client.site import Site, SiteError, failing_as
from fedprompt.common.errors import first_line
from fedprompt.common.files.storage import Arrays
from fedprompt.common.settings.rules import MissingCapabilityError
from fedprompt.common.wire.messages import (
    PROTOCOL,
    Body,
    Declined,
    EvaluateRequest,
    Failure,
    FailureReply,
    HelloRequest,
    JoiningRequest,
    KeyReply,
    KeyRequest,
    Request,
    Rule,
    ScoreRequest,
    SumRequest,
    TrainRequest,
    holds,
    pack,
    protocol_of,
    unpack,
)

LOG_NAME = "site.log"
LOG_MARK = " failed: "

_Answer = Callable[[Admitted, Any, Arrays], tuple[Body, Arrays]]
_QUERIES: dict[type[Request], _Answer] = {
    HelloRequest: answers.hello,
    KeyRequest: lambda admitted, request, arrays: (
        KeyReply(offer=keys.offer(admitted, request)),
        {},
    ),
    SumRequest: sum_answers.sums,
    JoiningRequest: joining.gains,
    ScoreRequest: score_answers.score,
}


def client_app(site_of: Callable[[Context], Site]) -> ClientApp:
    app = ClientApp()

    def handler(kind: type[Request], answer: _Answer) -> Callable[[Message, Context], Message]:
        return lambda message, context: _reply(message, site_of(context), context, kind, answer)

    @app.query()
    def query(message: Message, context: Context) -> Message:
        """Later kinds of request are queries too, which an earlier site refuses in good order."""
        kind = next((kind for kind in _QUERIES if holds(message.content, kind)), HelloRequest)
        return handler(kind, _QUERIES[kind])(message, context)

    app.train()(handler(TrainRequest, answers.train))
    app.evaluate()(handler(EvaluateRequest, answers.evaluate))
    return app


def _reply(
    message: Message, site: Site, context: Context, kind: type[Request], answer: _Answer
) -> Message:
    """Whatever a phase asks, this is the only way in and out."""
    request = None
    try:
        request, arrays = _receive(message, site, kind)
        admitted = admit(site, request, arrays, context.state)
        body, sent, unmasked = _answered(admitted, request, arrays, answer)
        content = pack(body, sent)
        _audit(site, "out", request, body, sent, unmasked)
    except Exception as error:
        if getattr(error, "rule", None) != Rule.AWAITING_APPROVAL:
            _log(site, kind.__name__, error)
        if isinstance(error, UnreadableImageError):
            site.forget_data()
        body = FailureReply(failure=_code(error))
        if isinstance(error, DeclinedError):
            body = Declined(site=site.name, rule=error.rule)
        try:
            _audit(site, "out", request, body, {})
        except SiteError:  # This one code is all that can leave without a line.
            body = FailureReply(failure=Failure.STATE)
        content = pack(body)
    return Message(content, reply_to=message)


def _answered(
    admitted: Admitted, request: Request, given: Arrays, answer: _Answer
) -> tuple[Body, Arrays, Unmasked | None]:
    """What leaves, and in a masked study what it was made from."""
    site, attempt = admitted.site, request.masking
    if request.study.secure_aggregation:
        if not attempt and not isinstance(request, HelloRequest | KeyRequest):
            raise DeclinedError(Rule.MASKING, "a masked study asks for a reply without a mask")
    elif attempt or request.roster or isinstance(request, KeyRequest):
        raise SiteError(Failure.BAD_REQUEST) from ValueError("this study is not masked")
    key = attempt and keys.taken(site, admitted.memory, request, attempt)
    body, sent = answer(admitted, request, given)
    release(admitted, request, body, sent)
    if not request.study.secure_aggregation or isinstance(request, KeyRequest):
        return body, sent, None
    clear = sealing.clear_part(admitted, body)
    if not (attempt and key):
        return clear, sent, Unmasked(body, {})
    values = sealing.summands(admitted, request, attempt, given, body, sent)
    site.policy.check_values(sum(value.size for value in values.values()))
    masked = keys.masked(values, site.name, key, attempt, keys.context(request, given))
    return clear, masked, Unmasked(body, sent)


def _receive(message: Message, site: Site, kind: type[Request]) -> tuple[Request, Arrays]:
    try:
        if (theirs := protocol_of(message.content)) != PROTOCOL:
            older = "this site" if isinstance(theirs, int) and theirs > PROTOCOL else "it"
            problem = ValueError(
                f"the coordinator speaks protocol {theirs!r} and this site {PROTOCOL}. They must "
                f"run the same release: upgrade {older}"
            )
            raise SiteError(Failure.PROTOCOL) from problem
        with failing_as(Failure.BAD_REQUEST):
            request, arrays = unpack(message.content, kind)
    except Exception:
        _audit(site, "in", None, None, {})
        raise
    _audit(site, "in", request, request, arrays)
    return request, arrays


def _audit(
    site: Site,
    direction: Literal["in", "out"],
    request: Request | None,
    body: Body | None,
    arrays: Arrays,
    unmasked: Unmasked | None = None,
) -> None:
    if site.audit:
        with failing_as(Failure.STATE):
            site.audit.record(direction, request, body, arrays, unmasked)


def _code(error: Exception) -> Failure:
    if isinstance(error.__cause__, UnknownClassError):
        return Failure.CLASSES
    if isinstance(error.__cause__, MissingCapabilityError):
        return Failure(error.__cause__.missing.failure_code)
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
