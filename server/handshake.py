"""Greets the sites as they connect, admits them to the study, and waits for absent ones."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from flwr.app import Message

from fedprompt.common.queries.greeting import Hello, HelloQuery
from fedprompt.common.wire.messages import UPGRADE_TOGETHER, Failure, Rule, pack
from fedprompt.server.exchange import Exchange, Node
from fedprompt.server.run_folder import RunInfo
from fedprompt.strategies.roster import Roster
from fedprompt.strategies.screening import (
    DECLINED,
    OVERLAP,
    UNDECIDED,
    Refusal,
    RefusedError,
    open_reply,
)

# A site that let its first hello expire is asked again each round, but holds none up for long.
_SECOND_HELLO_SECONDS = 15
# A site with a fault that may pass is greeted again at once, and then after pauses that double.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 20


@dataclass
class Handshake:
    info: RunInfo
    roster: Roster
    exchange: Exchange
    # Why each connected node that is not a member was turned away, by its site's name if known.
    refused: dict[str, str] = field(default_factory=dict)
    _greeted: dict[int, Node] = field(default_factory=dict)
    _silent: set[int] = field(default_factory=set)
    # By site: when it is to be greeted again, and the pause after its next fault.
    _retries: dict[str, float] = field(default_factory=dict)
    _pauses: dict[str, float] = field(default_factory=dict)

    def absent(self) -> list[str]:
        """The provisioned sites that are not connected."""
        connected = {node.site for node in self.exchange.nodes().values()}
        return sorted(site for site in self.exchange.expected_sites() if site not in connected)

    def wait_for(self, sites: Collection[str], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (late := [s for s in self.absent() if s in sites]) and time.monotonic() < deadline:
            self.exchange.observer.waiting("connecting", late, deadline - time.monotonic())
            self.exchange.pause()

    def wait_for_decisions(self, undecided: Collection[str] = ()) -> bool:
        """Waits as long as it takes, and returns whether it had to.

        `undecided` are members that have since asked for a decision. A site connects anew once
        someone there has decided.
        """
        has_waited = False
        for site in undecided if self.exchange.site_keys else ():
            self._refuse(site, UNDECIDED)
        while self.exchange.site_keys:
            waiting = {site for site, why in self.refused.items() if why == UNDECIDED}
            if not (sites := sorted(waiting & self.exchange.expected_sites())):
                break
            has_waited = True
            self.exchange.observer.waiting("approval", sites, math.inf)
            self.exchange.pause()
            if self._strangers(self.exchange.nodes()):
                self.greet_new_nodes()
        return has_waited

    def greet_again(self, site: str) -> None:
        self._greeted.pop(self.roster.nodes.get(site, 0), None)

    def retry(self, site: str, reason: str) -> bool:
        """Has a real site greeted again in a while, if its fault may pass. Says whether it may.

        Data that a site could never read for this study is a mistake, which no waiting mends.
        """
        has_lost_data = reason == Failure.DATA and site in self.roster.members
        if not self.exchange.site_keys or not (reason == Failure.STATE or has_lost_data):
            return False
        if site not in self._retries:
            pause = self._pauses.get(site, 0)
            self._retries[site] = time.monotonic() + pause
            self._pauses[site] = min(2 * pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        return True

    def recovering(self) -> set[str]:
        """The sites that `retry` has yet to greet again."""
        return set(self._retries)

    def have_recovered(self, sites: Collection[str]) -> None:
        self._pauses = {site: pause for site, pause in self._pauses.items() if site not in sites}

    def reason_for(self, error: RefusedError) -> str:
        """A new roster overlaps the old one everywhere, so the sites' decisions are waited for."""
        return UNDECIDED if error.reason == OVERLAP and self.info.earlier_rosters else error.reason

    def attempts(self, seconds: float, worth_waiting: Callable[[], bool]) -> Iterator[None]:
        """Yields at once, and for `seconds` again whenever it has greeted a site.

        A site that connected during the last attempt gets one more, however late it is.
        """
        deadline, is_last = time.monotonic() + seconds, False
        while True:
            yield
            if is_last:
                return
            hopeful = worth_waiting()
            while not self._strangers(self.exchange.nodes()):
                if time.monotonic() >= deadline or not hopeful:
                    return
                task = "retrying after a fault" if self._retries else "connecting"
                late = sorted({*self.absent(), *self._retries})
                self.exchange.observer.waiting(task, late, deadline - time.monotonic())
                self.exchange.pause()
            is_last = time.monotonic() >= deadline
            self.greet_new_nodes()

    def greet_new_nodes(self) -> None:
        """A site is greeted once for each connection: after a restart, it may have changed."""
        nodes, seconds = self.exchange.nodes(), self.info.study.round_timeout
        if not (strangers := self._strangers(nodes)):
            seconds = min(seconds, _SECOND_HELLO_SECONDS)
        strangers += self._silent
        if not strangers:
            return
        replies = self.exchange.send("greeting sites", map(self._hello, strangers), seconds)
        by_node = {reply.metadata.src_node_id: reply for reply in replies}
        self._introduce(by_node, seconds)
        self._greeted |= {node: nodes[node] for node in strangers}
        self._silent = set(strangers) - by_node.keys()
        for node in strangers:
            self._retries.pop(nodes[node].site or "", None)
        greetings = []
        for node in strangers:
            try:
                hello = open_reply(by_node.get(node), Hello)[0]
                greetings.append((nodes[node].site or hello.site, node, hello))
            except RefusedError as error:
                site = nodes[node].site or error.site or f"node {node}"
                self._refuse(site, self.reason_for(error))
                self.retry(site, error.reason)
        greetings.sort(key=lambda greeting: greeting[0])
        # Unless the study pins a backbone, the one that most of the first sites have is right.
        offered = Counter(hello.fingerprint for _, _, hello in greetings)
        agreed = self._pinned() or max(offered, key=offered.__getitem__, default=None)
        for site, node, hello in greetings:
            if reason := self._objection(site, hello, agreed):
                self._refuse(site, reason.value)
            else:
                self._admit(site, node, hello)

    def _introduce(self, replies: dict[int, Message], seconds: float) -> None:
        """Tells those who have yet to decide who else is invited. A roster says so by itself."""
        undecided = [node for node, reply in replies.items() if _answer(reply) == UNDECIDED]
        if undecided and not self.info.roster:
            invited = tuple(sorted(self.exchange.expected_sites()))
            requests = [self._hello(node, invited=invited) for node in undecided]
            again = self.exchange.send("greeting sites", requests, seconds)
            replies |= {reply.metadata.src_node_id: reply for reply in again}

    def _pinned(self) -> str | None:
        return self.info.study.backbone.fingerprint or self.roster.fingerprint

    def _strangers(self, nodes: dict[int, Node]) -> list[int]:
        """Forgets the connections that have ended, and returns those not greeted yet."""
        now, connected = time.monotonic(), {node.site for node in nodes.values()}
        self._retries = {site: due for site, due in self._retries.items() if site in connected}
        self._greeted = {
            number: node
            for number, node in self._greeted.items() & nodes.items()
            if self._retries.get(node.site or "", math.inf) > now
        }
        self._silent &= self._greeted.keys()
        members = self.roster.nodes.items()
        self.roster.nodes = {site: node for site, node in members if node in self._greeted}
        return [node for node in nodes if node not in self._greeted]

    def _admit(self, site: str, node: int, hello: Hello) -> None:
        self.refused.pop(site, None)
        self.roster.fingerprint = hello.fingerprint
        self.roster.admit(site, node, hello.label_counts or (), hello.train_images)
        self.roster.keys[site] = hello.public_key
        (self.roster.guarded.discard if hello.exact_counts else self.roster.guarded.add)(site)
        member = self.roster.members[site]
        member.made_model |= hello.made_model
        self.roster.has_cases |= hello.has_cases
        if self.info.study.is_private:
            member.has_spent(hello.epsilon)
            self.roster.has_epsilon_by_image |= hello.privacy_unit == "image"
        if member.accepted_round not in (0, *hello.rounds_kept):
            member.accepted_round = 0
            self.exchange.observer.note(f"{site} has lost its state, and starts as a new site.")

    def _refuse(self, site: str, reason: str) -> None:
        if self.refused.get(site) != reason and self.exchange.site_keys:
            note = f"{site} was not admitted: {reason}."
            if reason == UNDECIDED:
                note = f"{site} waits for someone there to approve or decline the study."
            if reason == Failure.STATE:
                note += " Its disk may be full. It is asked again until it answers."
            if reason == Refusal.WRONG_PROTOCOL:
                note += f" It runs another release than the coordinator. {UPGRADE_TOGETHER}"
            if reason == DECLINED + Rule.FEATURE_SUMS:
                note += " The study needs sums of features, which its hospital must allow first."
            if reason == DECLINED + Rule.NOT_INSTALLED:
                note += f" It needs the package that has the method {self.info.study.method}."
            self.exchange.observer.note(note)
        self.refused[site] = reason

    def _hello(self, node: int, invited: tuple[str, ...] = ()) -> Message:
        query = HelloQuery(**self.info.heading(), invited=invited)
        return Message(pack(query), node, query.message_type)

    def _objection(self, site: str, hello: Hello, fingerprint: str | None) -> Refusal | None:
        classes, counts = self.info.study.classes, hello.label_counts
        if hello.site != site or site in self.roster.nodes:
            return Refusal.WRONG_NAME
        if hello.fingerprint != fingerprint:
            return Refusal.WRONG_BACKBONE
        if hello.classes != classes or (counts is not None and len(counts) != len(classes)):
            return Refusal.WRONG_CLASSES
        if counts is None and self.info.study.needs_label_counts and not self.info.roster:
            return Refusal.MALFORMED
        return None


def _answer(reply: Message) -> Hello | str:
    """The site's hello, or why there is none."""
    try:
        return open_reply(reply, Hello)[0]
    except RefusedError as error:
        return error.reason
