"""The coordinator's grid: who is connected, and the one request that each site has to answer.

All of it is in memory, since the run folder is the only record. A site that asks for work gets its
unanswered request again, so no loss on the way needs to be noticed.
"""

import hashlib
import secrets
import threading
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from flwr.app import Message

from fedprompt.common.wire.transport import (
    MIN_BYTES_PER_SECOND,
    BaseGrid,
    NodeInfo,
    ReceivedObjects,
    SerializedMessage,
)

# A site that signs out may be renewing its connection, and counts as online for so long.
_RECONNECT_SECONDS = 3
# The longest gap in a reply that is waited out past the deadline, however fast it has come so far.
_GAP_SECONDS = 30


@dataclass
class _NodeState:
    key: bytes
    # Changes whenever the site connects anew.
    session: str = ""
    online_until: float = 0
    # Until then, nobody else can sign in with the key.
    reserved_until: float = 0
    request: SerializedMessage | None = None
    request_expires: float = 0
    reply: SerializedMessage | None = None
    received: ReceivedObjects = field(default_factory=ReceivedObjects)
    # Each piece of a reply moves it on by the time that the piece takes on the slowest line.
    reply_deadline: float = 0

    def is_online(self) -> bool:
        return time.monotonic() < self.online_until

    def pending_request(self) -> SerializedMessage | None:
        is_answered = self.reply is not None and not self.reply.missing
        is_expired = time.monotonic() > max(self.request_expires, self.reply_deadline)
        return None if is_answered or is_expired else self.request


class FleetGrid(BaseGrid):
    """A message that is pushed to a node replaces the one that it has not answered yet."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[str, bytes] = {}
        self.revoked: frozenset[bytes] = frozenset()
        self.reply_arrived = threading.Event()
        self._nodes: dict[int, _NodeState] = {}
        self._changed = threading.Condition()

    def get_node_ids(self) -> list[int]:
        return [node.node_id for node in self.get_nodes()]

    def get_nodes(self) -> list[NodeInfo]:
        with self._changed:
            return [
                NodeInfo(node_id=node, public_key=state.key, last_activated_at=state.session)
                for node, state in self._nodes.items()
                if state.is_online()
            ]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        requests = [(each.metadata, SerializedMessage.from_message(each)) for each in messages]
        with self._changed:
            for metadata, request in requests:
                if state := self._nodes.get(metadata.dst_node_id):
                    state.request, state.reply = request, None
                    state.request_expires = time.monotonic() + metadata.ttl
            self._changed.notify_all()
        return [request.id for _, request in requests]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        wanted, replies = set(message_ids), []
        with self._changed:
            for state in self._nodes.values():
                request, reply = state.request, state.reply
                if request and reply and request.id in wanted and not reply.missing:
                    replies.append(reply.to_reply(request))
                    state.request = state.reply = None
                    state.received.discard(reply.contents)
                    state.reply_deadline = 0
        return replies

    def reply_deadline(self, nodes: Collection[int]) -> float:
        with self._changed:
            states = (state for node, state in self._nodes.items() if node in nodes)
            return max((state.reply_deadline for state in states), default=0)

    def set_keys(self, sites: Mapping[str, bytes], revoked: Iterable[bytes]) -> None:
        """From now on only these sites are admitted, each by its public key."""
        with self._changed:
            self.sites, self.revoked = dict(sites), frozenset(revoked)
            nodes = {_node_id(key): _NodeState(key) for key in sites.values()}
            self._nodes = {node: self._nodes.get(node, new) for node, new in nodes.items()}

    def online_by_site(self) -> dict[str, bool]:
        online = self.get_node_ids()
        return {site: _node_id(key) in online for site, key in self.sites.items()}

    def withdraw_requests(self) -> None:
        with self._changed:
            for state in self._nodes.values():
                state.request = state.reply = None
                state.received, state.reply_deadline = ReceivedObjects(), 0

    # The rest serves the sites' calls. A node that has just been revoked raises `KeyError`.

    def find_node(self, key: bytes) -> int | None:
        return node if (node := _node_id(key)) in self._nodes else None

    def sign_in(self, node: int, seconds: float) -> bool:
        """False if the key is in use. The node is online only from its first heartbeat on."""
        with self._changed:
            state = self._nodes[node]
            if time.monotonic() < state.reserved_until:
                return False
            state.session, state.reserved_until = secrets.token_hex(8), time.monotonic() + seconds
            state.request = state.reply = None
            return True

    def sign_out(self, node: int) -> None:
        with self._changed:
            state = self._nodes[node]
            state.online_until = min(state.online_until, time.monotonic() + _RECONNECT_SECONDS)
            state.reserved_until = 0

    def mark_online(self, node: int, seconds: float) -> None:
        with self._changed:
            state = self._nodes[node]
            if not state.is_online():  # The study may have given it up, and must greet it again.
                state.session = secrets.token_hex(8)
            state.online_until = state.reserved_until = time.monotonic() + seconds

    def pending_request(self, node: int, wait_seconds: float = 0) -> SerializedMessage | None:
        with self._changed:
            return self._changed.wait_for(self._nodes[node].pending_request, wait_seconds)

    def begin_reply(self, node: int, reply: SerializedMessage) -> dict[str, int]:
        """The objects to send, with how many bytes of each are here from an earlier try.

        There are none unless `reply` answers the node's pending request.
        """
        with self._changed:
            state = self._nodes[node]
            request = state.pending_request()
            if request is None or request.id != reply.header.metadata.reply_to_message_id:
                return {}
            state.reply = reply
            self._complete_reply(reply, state.received)
            return {key: state.received.size(key) for key in sorted(reply.missing)}

    def add_to_reply(self, node: int, key: str, offset: int, piece: bytes, size: int) -> bool:
        """Takes a piece of the object `key` of `size` bytes. False if the site should stop."""
        with self._changed:
            state = self._nodes[node]
            reply, is_last = state.reply, offset + len(piece) >= size
            if reply is None or key not in reply.missing:
                return reply is not None and key in reply.contents
            if not state.received.add_piece(key, offset, piece, is_last):
                return False
            now = time.monotonic()
            earned = max(now, state.reply_deadline) + len(piece) / MIN_BYTES_PER_SECOND
            state.reply_deadline = min(earned, now + _GAP_SECONDS)
            if not is_last:
                return True
            self._complete_reply(reply, state.received)
            return key in reply.contents

    def _complete_reply(self, reply: SerializedMessage, received: ReceivedObjects) -> None:
        reply.add_received(received)
        if not reply.missing:
            self.reply_arrived.set()


def _node_id(key: bytes) -> int:
    """It follows from the key, so it outlasts a restart that the site has not noticed."""
    return int.from_bytes(hashlib.sha256(key).digest()[:8])
