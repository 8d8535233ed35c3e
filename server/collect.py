"""Puts a query to the sites, and returns what they answered. Every phase of a study asks this way.

It waits for absent sites, asks again after passing faults, and in a masked study agrees on masks
first. Of tensors that add up it keeps nothing but the total.
"""

import math
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np
from flwr.app import Message

from fedprompt.common.errors import RunError, listing
from fedprompt.common.files.storage import Arrays, shapes_of
from fedprompt.common.queries.base import Layout, Query
from fedprompt.common.queries.greeting import KeyQuery
from fedprompt.common.statistics import fixed_point
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.wire.masking import CHECK, Attempt, Roster
from fedprompt.common.wire.messages import AnyBody, Failure, Summed, digests, pack, unpack
from fedprompt.server.session import Session
from fedprompt.strategies.screening import (
    OVERLAP,
    UNDECIDED,
    Refusal,
    RefusedError,
    ScreenedMessage,
    SiteReply,
    check_reply,
    open_reply,
)

# No more replies with sums than this can wait in memory.
_SITES_AT_ONCE = 16
# A site that says one of these is there, and may do better when it has been greeted again.
_RECOVERABLE = {Failure.KEY_LOST, Failure.STATE, Failure.DATA, UNDECIDED}
_PASSING = {Refusal.NO_REPLY, Refusal.NOT_CONNECTED, *_RECOVERABLE}
_NEEDS_DECISION = (
    "The sites' counts were not added up, since this total and an earlier one could together "
    "show one site's own counts. For exact pooled scores, someone must approve at {sites}, as "
    "`fedprompt studies STATE_FOLDER` shows. Then submit the study again."
)


@dataclass
class Collected(Generic[AnyBody]):
    # The good replies, by site.
    messages: dict[str, ScreenedMessage] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    # Of the tensors that add up, in fixed point.
    sums: Arrays = field(default_factory=dict)
    # Of each site's tensors as they came, to compare with its audit log.
    digests: dict[str, dict[str, str]] = field(default_factory=dict)
    # These two are set once a masked sum is complete. Every reply shares the totals.
    attempt: Attempt | None = None
    masked_totals: dict[str, Real] = field(default_factory=dict)

    @property
    def opened(self) -> list[SiteReply[AnyBody]]:
        """In order of the sites' names."""
        return [self.messages[site].opened for site in sorted(self.messages)]

    @property
    def replies(self) -> dict[str, AnyBody]:
        return {each.site: each.reply for each in self.opened}

    @property
    def totals(self) -> dict[str, Real]:
        return {name: fixed_point.decode(value) for name, value in self.sums.items()}


def collect(
    session: Session,
    activity: str,
    query: Query,
    given: Arrays,
    *,
    sites: Collection[str] | None = None,
    needed: int = 0,
    invite: Callable[[], Iterable[Sequence[str]]] | None = None,
    configure: Callable[[list[str]], Iterable[Message]] | None = None,
    check: Callable[[SiteReply[Any]], None] = lambda reply: None,
    waits_for_lost: bool = False,
    mask_among: Roster | None = None,
) -> Collected[Any]:
    """A masked study gets the answers of its whole roster, or raises `TooFewSitesError`.

    activity: what an observer is told.
    given: the tensors that go with the query.
    sites: whom to ask. By default all members of the study, and any that join meanwhile.
    needed: with fewer good replies it waits for absent sites, up to the round's timeout.
    invite: groups of sites, which are asked in turn until there are enough replies.
    configure: the messages for some sites, where a strategy varies the query by site.
    check: raises `RefusedError` for a reply that must not count.
    waits_for_lost: whether a site that drops out, has a passing fault or asks for a decision is
        waited for, however many have answered.
    mask_among: in a plain study, sites that answer under masks if all of them can. If one cannot,
        nobody waits for it, and the others are asked without masks.
    """
    handshake, study = session.handshake, session.study
    is_masked = study.secure_aggregation and query.is_maskable
    asking = _Asking(session, activity, query, given, configure, check)
    troubled, has_waited, patient_until = set[str](), False, math.inf

    def may_improve() -> bool:
        refused, absent = asking.found.refused, {*handshake.absent()}
        if is_masked:
            may_return = {*(session.info.roster or ())} <= session.exchange.expected_sites()
            return may_return and {*refused.values()} <= _PASSING
        if sites is None:
            return bool(absent or handshake.recovering())
        return bool(absent & asking.silent() or handshake.recovering() & {*sites})

    def groups() -> Iterable[Collection[str]]:
        return invite() if invite else [session.roster.members if sites is None else sites]

    if is_masked or sites is None:
        handshake.greet_new_nodes()
    if mask_among and not is_masked:
        asking.try_masked(mask_among)
    for _ in handshake.attempts(study.round_timeout, may_improve):
        if is_masked:
            handshake.wait_for_decisions()
            asking.ask_masked(session.info.roster or {})
        else:
            asking.ask_in_turn(groups(), needed)
        if waits_for_lost and not is_masked and not has_waited:
            handshake.wait_for(asking.silent(), study.join_timeout)
            handshake.greet_new_nodes()
            asking.ask_in_turn(groups(), needed)
            has_waited = True
        is_enough = asking.found.attempt if is_masked else len(asking.found.messages) >= needed
        was_decided = asking.recover(troubled, may_wait=waits_for_lost or not is_enough)
        if waits_for_lost and handshake.recovering():
            patient_until = min(patient_until, time.monotonic() + study.join_timeout)
            is_enough = is_enough and time.monotonic() >= patient_until
        if is_enough and not was_decided:
            break
    if is_masked and not asking.found.attempt:
        raise session.roster_error(asking.found.refused)
    handshake.have_recovered(asking.found.messages)
    return asking.found


@dataclass
class _Asking:
    session: Session
    activity: str
    query: Query
    given: Arrays
    configure: Callable[[list[str]], Iterable[Message]] | None = None
    check: Callable[[SiteReply[Any]], None] = lambda reply: None
    found: Collected[Any] = field(default_factory=Collected)
    # Those that have refused and may be asked again.
    _again: set[str] = field(default_factory=set)
    # Those that have just let a masked attempt time out, and must not hold up the plain one too.
    _timed_out: set[str] = field(default_factory=set)
    _roster: Roster | None = None

    def silent(self) -> set[str]:
        return {site for site, why in self.found.refused.items() if why == Refusal.NO_REPLY}

    def ask_in_turn(self, groups: Iterable[Collection[str]], needed: int) -> None:
        found, due = self.found, self.silent() - self._timed_out | self._again
        self._timed_out = set()
        for group in groups:
            asked = found.messages.keys() | found.refused.keys()
            self._ask([site for site in group if site in due or site not in asked])
            if len(found.messages) >= needed:
                break

    def try_masked(self, roster: Roster) -> None:
        """If it fails, nothing is kept of it but which sites let it time out."""
        self.ask_masked(roster)
        if {*self.found.refused.values()} == {Failure.KEY_LOST}:  # A site has restarted.
            self.ask_masked(roster)
        attempt, refused = self.found.attempt, self.found.refused
        if not (attempt and attempt.givers("counts")):
            if asking := sorted(s for s, why in refused.items() if why in (UNDECIDED, OVERLAP)):
                self.session.note(_NEEDS_DECISION.format(sites=listing(asking)))
            self._timed_out = self.silent()
            self.found = Collected(refused=dict.fromkeys(self._timed_out, Refusal.NO_REPLY.value))

    def ask_masked(self, roster: Roster) -> None:
        """An attempt that lacks a site is void, and has to be repeated with new keys."""
        session, sites, self._roster = self.session, sorted(roster), roster
        away = (site for site in sites if site not in session.roster.nodes)
        refused = {s: session.handshake.refused.get(s, Refusal.NOT_CONNECTED.value) for s in away}
        self.found = Collected(refused=refused)
        if refused:
            return
        attempt_id, part = secrets.token_hex(16), getattr(self.query, "part", None)
        query = KeyQuery(**session.heading() | {"roster": roster}, attempt=attempt_id, part=part)
        keys = _Asking(session, "agreeing on masks", query, {})
        keys._ask(sites)
        refused |= keys.found.refused
        if refused:
            return
        attempt = Attempt(id=attempt_id, offers={s: r.offer for s, r in keys.found.replies.items()})
        self._ask(sites, attempt)
        if refused:
            return
        if fixed_point.decode(self.found.sums.pop(CHECK)) != len(sites):
            raise RunError(
                "The sites' masks do not cancel, so they did not all get the same request, or one "
                "is faulty. Check that they run the same release."
            )
        self.found.masked_totals.update(self.found.totals)
        self.found.attempt = attempt

    def recover(self, troubled: set[str], may_wait: bool) -> bool:
        """Has sites with a passing fault greeted again. Says whether it waited for a decision."""
        handshake = self.session.handshake
        stuck = {site: why for site, why in self.found.refused.items() if why in _RECOVERABLE}
        undecided = [site for site, why in stuck.items() if why == UNDECIDED]
        was_decided = handshake.wait_for_decisions(undecided) if undecided and may_wait else False
        self._again = {
            s for s, why in stuck.items() if why == Failure.KEY_LOST or s not in troubled
        }
        self._again |= {*undecided} if was_decided else set()
        troubled |= self._again
        later = {site for site, why in stuck.items() if handshake.retry(site, why)}
        for site in self._again - later:
            handshake.greet_again(site)
        self._again |= later
        return was_decided

    def _ask(self, sites: list[str], attempt: Attempt | None = None) -> None:
        session, found = self.session, self.found
        found.refused |= dict.fromkeys(sites, Refusal.NO_REPLY.value)
        faulty = session.handshake.recovering() & {*sites} - session.roster.nodes.keys()
        found.refused |= {s: why for s, why in session.handshake.refused.items() if s in faulty}
        self._again -= {*sites}
        adds_up = attempt is not None or issubclass(self.query.reply_type, Summed)
        order = session.largest_first(sorted(s for s in sites if s in session.roster.nodes))
        size = _SITES_AT_ONCE if adds_up else max(1, len(order))
        for start in range(0, len(order), size):
            for site, message in self._exchange(order[start : start + size], attempt):
                try:
                    reply, arrays = open_reply(message, self.query.reply_type, attempt is not None)
                    opened = SiteReply(
                        site, reply, None if attempt else arrays, found.masked_totals
                    )
                    check_reply(self.query, site, reply, session.roster)
                    self.check(opened)
                    if adds_up:
                        self._add(reply, arrays, attempt is not None)
                except RefusedError as error:
                    found.refused[site] = session.handshake.reason_for(error)
                    continue
                if adds_up and not attempt:
                    opened = SiteReply(site, reply, {})
                found.messages[site] = ScreenedMessage(message, opened)
                found.digests[site] = digests(arrays)
                del found.refused[site]

    def _exchange(self, sites: list[str], attempt: Attempt | None) -> Iterator[tuple[str, Message]]:
        session, query = self.session, self.query
        by_node = {session.roster.nodes[site]: site for site in sites}
        masked = {"roster": self._roster, "masking": attempt} if attempt else {}
        if self.configure:
            messages = list(self.configure(sites))
            for message in messages if attempt else ():
                own, arrays = unpack(message.content, type(query))
                message.content = pack(own.model_copy(update=masked), arrays)
        else:
            content = pack(query.model_copy(update=masked), self.given)
            messages = [Message(content, node, query.message_type) for node in by_node]
        for reply in session.exchange.send(self.activity, messages, session.study.round_timeout):
            yield by_node[reply.metadata.src_node_id], reply

    def _add(self, reply: Any, arrays: Arrays, is_masked: bool) -> None:
        """Masked sums wrap around, as their masks do. Plain ones must not."""
        width = sum(getattr(reply, "widths", ()))
        layout = Layout(shapes_of(self.session.strategy.model), width, self.given)
        expected = self.query.summand_shapes(layout) | ({CHECK: (1,)} if is_masked else {})
        sums = self.found.sums or {name: np.zeros_like(array) for name, array in arrays.items()}
        if not shapes_of(arrays) == shapes_of(sums) == expected:
            raise RefusedError(Refusal.WRONG_SHAPE)
        if not is_masked and not all(fixed_point.can_add(sums[n], arrays[n]) for n in arrays):
            raise RefusedError(Refusal.NOT_FINITE)
        for name, array in arrays.items():
            sums[name] += array
        self.found.sums = sums
