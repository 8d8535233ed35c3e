"""Sends messages over Flower's grid and waits for the replies, up to a deadline."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from flwr.app import Message
from flwr.serverapp import Grid

from fedprompt.common.errors import RunError
from fedprompt.common.observer import Observer
from fedprompt.common.wire.messages import MOST_BYTES, size_of
from fedprompt.common.wire.transport import MIN_BYTES_PER_SECOND, BaseGrid

SiteKeys = Callable[[], Mapping[str, bytes]]

# No site can hold up a step for longer than the largest reply takes on the slowest line.
_MAX_EXTRA_SECONDS = MOST_BYTES / MIN_BYTES_PER_SECOND


@dataclass(frozen=True)
class Node:
    # The site that its key belongs to. Simulated nodes have no keys, and name themselves.
    site: str | None = None
    # Changes when the site connects anew, having lost whatever it was working on.
    session: str = ""


@dataclass(frozen=True)
class Exchange:
    """With `site_keys` the sites are real: they can be late, absent or restarted."""

    grid: Grid
    observer: Observer
    stop: threading.Event
    site_keys: SiteKeys | None = None
    # Ends a pause early. The grid may set it when a reply has arrived.
    news: threading.Event = field(default_factory=threading.Event)
    # The size of all messages' contents so far, as `bytes_sent` and `bytes_received`.
    traffic: Counter[str] = field(default_factory=Counter)

    def among(self, sites: Collection[str]) -> "Exchange":
        """With only these real sites, if any are named."""
        if not sites or (every := self.site_keys) is None:
            return self
        return replace(self, site_keys=lambda: {s: k for s, k in every().items() if s in sites})

    def expected_sites(self) -> set[str]:
        return set(self.site_keys()) if self.site_keys else set()

    def nodes(self) -> dict[int, Node]:
        """The connected nodes. One whose key is not a site's does not count."""
        if self.site_keys is None:
            return dict.fromkeys(self.grid.get_node_ids(), Node())
        sites = {key: site for site, key in self.site_keys().items()}
        return {
            node.node_id: Node(sites[node.public_key], node.last_activated_at)
            for node in self.grid.get_nodes()
            if node.public_key in sites
        }

    def send(self, task: str, messages: Iterable[Message], seconds: float) -> Iterator[Message]:
        """Yields the first reply from each node that answers in time, as it comes.

        The deadline moves on while a reply is still arriving over a slow line.
        """
        deadline = time.monotonic() + (seconds if self.site_keys else math.inf)
        latest = deadline + _MAX_EXTRA_SECONDS
        unanswered = {message.metadata.dst_node_id: message for message in messages}
        total, done = len(unanswered), 0
        sent_to: dict[int, Node] = {}
        pending: dict[str, int] = {}
        nodes = self.nodes()
        while True:
            unanswered = {node: sent for node, sent in unanswered.items() if node in nodes}
            due = [node for node in unanswered if sent_to.get(node) != nodes[node]]
            pending = {
                key: node for key, node in pending.items() if node in unanswered and node not in due
            }
            pending |= zip(
                self._push([unanswered[node] for node in due], deadline), due, strict=True
            )
            sent_to |= {node: nodes[node] for node in due}
            for reply in self.grid.pull_messages(sorted(pending)) if pending else ():
                if reply.has_error() and not self.site_keys:
                    # Our ClientApp never raises, and Flower keeps using a Ray worker that has died.
                    raise RunError(self.explain_error(reply))
                node = pending.pop(reply.metadata.reply_to_message_id, None)
                if node is not None:
                    del unanswered[node]
                    done += 1
                    if reply.has_content():
                        self.traffic["bytes_received"] += size_of(reply.content)
                    yield reply
            self.observer.working(task, done, total)
            if isinstance(self.grid, BaseGrid):
                deadline = min(max(deadline, self.grid.reply_deadline(unanswered)), latest)
            if not unanswered or time.monotonic() >= deadline:
                return
            if self.site_keys:
                late = sorted(nodes[node].site or "" for node in unanswered)
                self.observer.waiting(task, late, deadline - time.monotonic())
            self.pause()
            nodes = self.nodes() if self.site_keys else nodes

    def explain_error(self, reply: Message) -> str:
        """What to tell the user when Flower answers with an error in a node's place."""
        return (
            "A worker process has died, most likely for lack of memory. Go on with --resume, and "
            "fewer --workers or a machine with more memory."
        )

    def pause(self) -> None:
        if self.news.wait(0.2 if self.site_keys else 0.005):
            self.news.clear()
        if self.stop.is_set():
            raise RunError("The study was stopped.")

    def _push(self, messages: list[Message], deadline: float) -> list[str]:
        if deadline != math.inf:
            # Messages expire with the deadline, or a returning site would work through old rounds.
            seconds = max(1, deadline - time.monotonic())
            messages = [
                Message(m.content, m.metadata.dst_node_id, m.metadata.message_type, ttl=seconds)
                for m in messages
            ]
        self.traffic["bytes_sent"] += sum(size_of(message.content) for message in messages)
        ids = list(self.grid.push_messages(messages)) if messages else []
        if len(ids) != len(messages):
            raise RunError("Flower did not take the round's messages.")
        return ids
