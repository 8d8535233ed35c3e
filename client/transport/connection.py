"""One session with the coordinator, over Flower's gRPC Fleet API. Every call has a deadline.

It takes the place of Flower's SuperNode, which polls, waits without limit, and runs whatever code
the coordinator sends. Nothing here asks for code.
"""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import grpc
from flwr.app import Context, Message
from flwr.common.constant import PUBLIC_KEY_HEADER, SIGNATURE_HEADER, TIMESTAMP_HEADER
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.fleet_pb2_grpc import FleetStub
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import PullObjectRequest, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.primitives.asymmetric import sign_message

from fedprompt.common.errors import RevokedError
from fedprompt.common.wire.kits import LOOPBACK, REVOKED, SiteKit, node_key
from fedprompt.common.wire.transport import (
    MAX_SERIALIZED_BYTES,
    OFFSET_HEADER,
    SIZE_HEADER,
    ReceivedObjects,
    SerializedMessage,
    node_context,
)

UNREACHABLE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)

_SIGN_IN_SECONDS = 10
_CALL_SECONDS = 15
# For one piece of an object. A silent connection is ended sooner, by its heartbeat.
_TRANSFER_SECONDS = 120
# A heartbeat may have to wait behind a piece, so pieces are sized to take about this long.
_PIECE_SECONDS = 2
_MIN_PIECE_BYTES, _MAX_PIECE_BYTES = 2**15, 2**22
_SIGN_OUT_SECONDS = 2
# The coordinator counts a site as online for twice this long after a heartbeat.
_HEARTBEAT_INTERVAL_SECONDS = 15
# After a failed download, so that a request that never arrives whole makes no busy loop.
_PAUSE_SECONDS = 1


class KeyRefusedError(Exception):
    """The coordinator does not know the site's key, or another session is using it."""


class _PieceSize:
    """How many bytes to put into a call in one direction. It follows the speed of the line."""

    def __init__(self) -> None:
        self.bytes = _MIN_PIECE_BYTES

    def adapt(self, carried: int, began: float) -> None:
        """A short piece shows the line's delay and not its speed, so it changes nothing."""
        if carried == self.bytes:
            factor = min(2, _PIECE_SECONDS / max(time.monotonic() - began, 1e-6))
            self.bytes = min(max(int(factor * carried), _MIN_PIECE_BYTES), _MAX_PIECE_BYTES)


class Connection:
    def __init__(
        self, kit: SiteKit, known_node: int | None, received: ReceivedObjects | None = None
    ) -> None:
        """Signs in, or raises `RevokedError`, `KeyRefusedError` or `grpc.RpcError`.

        `known_node` is the id of this site's last session, which is ended first. `received` is
        what earlier sessions have downloaded of requests that are not answered yet.
        """
        self._received = received or ReceivedObjects()
        self._request_objects: list[str] = []
        self._download_size, self._upload_size = _PieceSize(), _PieceSize()
        self._kit, self._key = kit, kit.private_key()
        self._public_key = node_key(self._key.public_key())
        self.lost, self.is_renewed = threading.Event(), False
        options = {
            # Without a pool of its own, it would inherit the last one's failure and back-off.
            "grpc.use_local_subchannel_pool": 1,
            "grpc.enable_http_proxy": int(kit.host != LOOPBACK),
            "grpc.keepalive_time_ms": 1000 * _CALL_SECONDS,
            "grpc.max_receive_message_length": MAX_SERIALIZED_BYTES,
        }
        credentials = grpc.ssl_channel_credentials(kit.authority.read_bytes())
        self._channel = grpc.secure_channel(kit.address, credentials, list(options.items()))
        self._fleet = FleetStub(self._channel)
        try:
            self.node_id = self._sign_in(known_node)
        except BaseException:
            self._channel.close()
            raise
        self._node, self._context = Node(node_id=self.node_id), node_context(self.node_id)

    def send_heartbeat(self) -> None:
        request = SendNodeHeartbeatRequest(
            node=self._node, heartbeat_interval=_HEARTBEAT_INTERVAL_SECONDS
        )
        self._call(self._fleet.SendNodeHeartbeat, request, _CALL_SECONDS)

    def receive(self) -> Message | None:
        """`None` if no request has come for a few seconds, or the one that came was withdrawn."""
        poll = fleet.PullMessagesRequest(node=self._node)
        found = self._call(self._fleet.PullMessages, poll, _CALL_SECONDS)
        if not found.messages_list:
            return None
        header, tree = found.messages_list[0], found.message_object_trees[0]
        message = SerializedMessage.from_header(header, tree)
        for key in sorted(message.missing):
            if (content := self._download(key)) is None or not message.add_object(content):
                self.lost.wait(_PAUSE_SECONDS)
                return None
        self._request_objects = list(message.contents)
        return message.to_message()

    def answer(self, message: Message, app: Callable[[Message, Context], Message]) -> None:
        """Sends the reply of `app`, unless the request is withdrawn meanwhile."""
        reply = SerializedMessage.from_message(app(message, self._context))
        offer = fleet.PushMessagesRequest(
            node=self._node, messages_list=[reply.header], message_object_trees=[reply.tree]
        )
        for wanted in self._call(self._fleet.PushMessages, offer, _CALL_SECONDS).objects_to_push:
            key, _, offset = wanted.partition(":")
            if not self._upload(key, reply.contents[key], int(offset or 0)):
                return
        self._received.discard(self._request_objects)

    def renew(self) -> None:
        """Ends the session on purpose, so that the coordinator greets the site again."""
        self.is_renewed = True
        self.lost.set()

    def close(self, *, sign_out: bool = False) -> None:
        """Also ends the calls that other threads are waiting in."""
        self.lost.set()
        if sign_out:
            with suppress(grpc.RpcError):
                self._sign_out(self.node_id, _SIGN_OUT_SECONDS)
        self._channel.close()

    def _download(self, key: str) -> bytes | None:
        """`None` if the object is damaged, or its request has been withdrawn."""
        request = PullObjectRequest(node=self._node, object_id=key)
        while (content := self._received.get(key)) is None:
            offset, size = self._received.size(key), self._download_size.bytes
            # It asks for the last byte again, so that only a withdrawn object gives nothing.
            start, began = max(0, offset - 1), time.monotonic()
            headers = {OFFSET_HEADER: start, SIZE_HEADER: size}
            found = self._call(self._fleet.PullObject, request, _TRANSFER_SECONDS, headers)
            piece = found.object_content
            self._download_size.adapt(len(piece), began)
            new, is_last = piece[offset - start :], len(piece) != size
            if not piece or not self._received.add_piece(key, offset, new, is_last):
                return None
        return content

    def _upload(self, key: str, content: bytes, offset: int) -> bool:
        """Sends the object from `offset` on. False if the coordinator no longer wants it."""
        while True:
            piece, began = content[offset : offset + self._upload_size.bytes], time.monotonic()
            request = PushObjectRequest(node=self._node, object_id=key, object_content=piece)
            headers = {OFFSET_HEADER: offset, SIZE_HEADER: len(content)}
            if not self._call(self._fleet.PushObject, request, _TRANSFER_SECONDS, headers).stored:
                return False
            self._upload_size.adapt(len(piece), began)
            if (offset := offset + len(piece)) >= len(content):
                return True

    def _sign_in(self, known_node: int | None) -> int:
        if known_node is not None:
            try:
                self._sign_out(known_node, _SIGN_IN_SECONDS)
            except grpc.RpcError as error:
                if error.code() in UNREACHABLE:
                    raise
        request = fleet.ActivateNodeRequest(heartbeat_interval=_HEARTBEAT_INTERVAL_SECONDS)
        try:
            return int(self._call(self._fleet.ActivateNode, request, _SIGN_IN_SECONDS).node_id)
        except grpc.RpcError as error:
            cause = FlowerError.from_json(error.details())
            if cause is None or cause.code != ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED:
                raise
            refusal = (
                f"The coordinator at {self._kit.address} refuses the key of {self._kit.name}: it "
                "is not registered or has been revoked"
            )
            if cause.public_details == REVOKED:
                raise RevokedError(
                    f"{refusal}. The coordinator says that it is revoked, so the site stops "
                    "trying. A new kit lets it in again."
                ) from error
            raise KeyRefusedError(
                f"{refusal}, or the same kit is in use elsewhere or was until a minute ago. Ask "
                "the coordinator to check `fedprompt status`."
            ) from error

    def _sign_out(self, node_id: int, seconds: float) -> None:
        request = fleet.DeactivateNodeRequest(node_id=node_id)
        self._call(self._fleet.DeactivateNode, request, seconds)

    def _call(
        self,
        method: Callable[..., Any],
        request: object,
        seconds: float,
        headers: Mapping[str, int] | None = None,
    ) -> Any:
        """Flower's node authentication: every call carries the time, signed by the site's key."""
        now = datetime.now(UTC).isoformat()
        metadata = (
            (PUBLIC_KEY_HEADER, self._public_key),
            (TIMESTAMP_HEADER, now),
            (SIGNATURE_HEADER, sign_message(self._key, now.encode())),
            *((name, str(value)) for name, value in (headers or {}).items()),
        )
        return method(request, timeout=seconds, metadata=metadata)
