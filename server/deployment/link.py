"""Who is connected, and the one request that each site has to answer. To a ServerApp, its grid.

All of it is in memory, since the run folder is the only record. A site that asks for work gets its
unanswered request again, so no loss on the way needs to be noticed.
"""

import hashlib
import secrets
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from flwr.app import Message
from flwr.proto.node_pb2 import NodeInfo

from fedprompt.common.wire.parcels import Parcel

# A site that signs out may be renewing its connection, and keeps its place for so long.
_RETURN_SECONDS = 3


@dataclass
class _Line:
    key: bytes
    session: str = ""
    online_until: float = 0
    # Until then, nobody else can sign in with the key.
    taken_until: float = 0
    request: Parcel | None = None
    expires: float = 0
    reply: Parcel | None = None

    def is_online(self) -> bool:
        return time.monotonic() < self.online_until

    def open_request(self) -> Parcel | None:
        is_answered = self.reply is not None and not self.reply.missing
        return None if is_answered or time.monotonic() > self.expires else self.request


@dataclass
class Link:
    sites: dict[str, bytes] = field(default_factory=dict)
    revoked: frozenset[bytes] = frozenset()
    # Set when a reply has arrived.
    news: threading.Event = field(default_factory=threading.Event)
    _lines: dict[int, _Line] = field(default_factory=dict)
    _changed: threading.Condition = field(default_factory=threading.Condition)

    def admit_only(self, sites: Mapping[str, bytes], revoked: Iterable[bytes]) -> None:
        with self._changed:
            self.sites, self.revoked = dict(sites), frozenset(revoked)
            lines = {_node_id(key): _Line(key) for key in sites.values()}
            self._lines = {node: self._lines.get(node, line) for node, line in lines.items()}

    def online(self) -> dict[str, bool]:
        keys = {node.public_key for node in self.get_nodes()}
        return {site: key in keys for site, key in self.sites.items()}

    def withdraw_requests(self) -> None:
        with self._changed:
            for line in self._lines.values():
                line.request = line.reply = None

    # What the sites call. A node that has just been revoked raises `KeyError`.

    def node_of(self, key: bytes) -> int | None:
        return node if (node := _node_id(key)) in self._lines else None

    def sign_in(self, node: int, seconds: float) -> bool:
        """It counts as online from its first sign of life: a key may only have been tried."""
        with self._changed:
            line = self._lines[node]
            if time.monotonic() < line.taken_until:
                return False
            line.session, line.taken_until = secrets.token_hex(8), time.monotonic() + seconds
            line.request = line.reply = None
            return True

    def sign_out(self, node: int) -> None:
        with self._changed:
            line = self._lines[node]
            line.online_until = min(line.online_until, time.monotonic() + _RETURN_SECONDS)
            line.taken_until = 0

    def heard_from(self, node: int, seconds: float) -> None:
        with self._changed:
            line = self._lines[node]
            if not line.is_online():  # The study may have given it up, and must greet it again.
                line.session = secrets.token_hex(8)
            line.online_until = line.taken_until = time.monotonic() + seconds

    def request_for(self, node: int, seconds: float = 0) -> Parcel | None:
        with self._changed:
            return self._changed.wait_for(self._lines[node].open_request, seconds)

    def begin_reply(self, node: int, request_id: str, reply: Parcel) -> bool:
        """False where the request has been withdrawn."""
        with self._changed:
            line = self._lines[node]
            if (request := line.open_request()) is None or request.id != request_id:
                return False
            line.reply = reply
            return True

    def add_to_reply(self, node: int, content: bytes) -> bool:
        with self._changed:
            reply = self._lines[node].reply
            if reply is None or not reply.add(content):
                return False
            if not reply.missing:
                self.news.set()
            return True

    # As much of Flower's grid as `Exchange` uses.

    def get_nodes(self) -> list[NodeInfo]:
        with self._changed:
            return [
                NodeInfo(node_id=node, public_key=line.key, last_activated_at=line.session)
                for node, line in self._lines.items()
                if line.is_online()
            ]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        parcels = [(message.metadata, Parcel.of(message)) for message in messages]
        with self._changed:
            for metadata, parcel in parcels:
                if line := self._lines.get(metadata.dst_node_id):
                    line.request, line.reply = parcel, None
                    line.expires = time.monotonic() + metadata.ttl
            self._changed.notify_all()
        return [parcel.id for _, parcel in parcels]

    def pull_messages(self, ids: Iterable[str]) -> list[Message]:
        wanted, answered = set(ids), []
        with self._changed:
            for line in self._lines.values():
                request, reply = line.request, line.reply
                if request and reply and request.id in wanted and not reply.missing:
                    answered.append(reply.opened_as_reply_to(request))
                    line.request = line.reply = None
        return answered


def _node_id(key: bytes) -> int:
    """The same after a restart, which a site may not have noticed."""
    return int.from_bytes(hashlib.sha256(key).digest()[:8])
