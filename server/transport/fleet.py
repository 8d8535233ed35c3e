"""Serves a `FleetGrid` over the calls of Flower's gRPC Fleet API that our sites make.

Unlike Flower's SuperLink it holds a site's call until there is work, so nobody polls. It also
carries an object in pieces, so that a slow line delays no heartbeat and a broken transfer resumes.
"""

from types import SimpleNamespace
from typing import Any

import grpc
from flwr.common.constant import HEARTBEAT_PATIENCE, PUBLIC_KEY_HEADER
from flwr.proto import fleet_pb2 as fleet
from flwr.proto import heartbeat_pb2, message_pb2
from flwr.proto.fleet_pb2_grpc import FleetServicer, add_FleetServicer_to_server
from flwr.server.superlink.fleet.grpc_rere.node_auth_server_interceptor import (
    NodeAuthServerInterceptor,
)
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.grpc import generic_create_grpc_server
from flwr.supercore.interceptors import RpcErrorTranslationServerInterceptor
from flwr.supercore.utils import get_metadata_bytes

from fedprompt.common.wire.kits import REVOKED, ServerKit
from fedprompt.common.wire.transport import (
    MAX_SERIALIZED_BYTES,
    OFFSET_HEADER,
    SIZE_HEADER,
    SerializedMessage,
)
from fedprompt.server.transport.grid import FleetGrid

_HOLD_SECONDS = 5
_MAX_HEARTBEAT_SECONDS = 30
_KEEPALIVE_SECONDS = 30


def start_server(
    grid: FleetGrid, kit: ServerKit, address: str, *others: grpc.GenericRpcHandler
) -> grpc.Server:
    """Listens on `address` with TLS. Every call must be signed with a site's key.

    `others` are further services on that port, which check their callers themselves.
    """
    # Flower's check of a call asks a SuperLink's state for nothing but the node of a key.
    state = SimpleNamespace(get_node_id_by_public_key=grid.find_node)
    factory: Any = SimpleNamespace(state=lambda: state)
    keys = (kit.authority.read_bytes(), kit.certificate.read_bytes(), kit.key.read_bytes())
    server = generic_create_grpc_server(
        (_Fleet(grid), add_FleetServicer_to_server),
        address,
        max_message_length=MAX_SERIALIZED_BYTES,
        keepalive_time_ms=1000 * _KEEPALIVE_SECONDS,
        certificates=keys,
        interceptors=[RpcErrorTranslationServerInterceptor(), NodeAuthServerInterceptor(factory)],
    )
    server.add_generic_rpc_handlers(others)
    server.start()
    return server


class _Fleet(FleetServicer):
    def __init__(self, grid: FleetGrid) -> None:
        self._grid = grid

    def ActivateNode(
        self, request: fleet.ActivateNodeRequest, context: grpc.ServicerContext
    ) -> fleet.ActivateNodeResponse:
        # The key that signed the call. The request may name any.
        key = get_metadata_bytes(context.invocation_metadata(), PUBLIC_KEY_HEADER) or b""
        node = self._grid.find_node(key)
        if node is None or not self._grid.sign_in(
            node, _online_seconds(request.heartbeat_interval)
        ):
            details = REVOKED if key in self._grid.revoked else None
            code = ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED
            raise FlowerError(code, "A key was refused.", public_details=details)
        return fleet.ActivateNodeResponse(node_id=node)

    def DeactivateNode(
        self, request: fleet.DeactivateNodeRequest, context: grpc.ServicerContext
    ) -> fleet.DeactivateNodeResponse:
        self._grid.sign_out(request.node_id)
        return fleet.DeactivateNodeResponse()

    def SendNodeHeartbeat(
        self, request: heartbeat_pb2.SendNodeHeartbeatRequest, context: grpc.ServicerContext
    ) -> heartbeat_pb2.SendNodeHeartbeatResponse:
        self._grid.mark_online(request.node.node_id, _online_seconds(request.heartbeat_interval))
        return heartbeat_pb2.SendNodeHeartbeatResponse(success=True)

    def PullMessages(
        self, request: fleet.PullMessagesRequest, context: grpc.ServicerContext
    ) -> fleet.PullMessagesResponse:
        if (pending := self._grid.pending_request(request.node.node_id, _HOLD_SECONDS)) is None:
            return fleet.PullMessagesResponse()
        return fleet.PullMessagesResponse(
            messages_list=[pending.header], message_object_trees=[pending.tree]
        )

    def PullObject(
        self, request: message_pb2.PullObjectRequest, context: grpc.ServicerContext
    ) -> message_pb2.PullObjectResponse:
        pending = self._grid.pending_request(request.node.node_id)
        content = pending.contents.get(request.object_id, b"") if pending else b""
        offset, size = _offset_and_size(context, len(content))
        return message_pb2.PullObjectResponse(object_content=content[offset : offset + size])

    def PushMessages(
        self, request: fleet.PushMessagesRequest, context: grpc.ServicerContext
    ) -> fleet.PushMessagesResponse:
        header, tree = request.messages_list[0], request.message_object_trees[0]
        reply = SerializedMessage.from_header(header, tree)
        wanted = self._grid.begin_reply(request.node.node_id, reply)
        return fleet.PushMessagesResponse(
            objects_to_push=[f"{key}:{offset}" if offset else key for key, offset in wanted.items()]
        )

    def PushObject(
        self, request: message_pb2.PushObjectRequest, context: grpc.ServicerContext
    ) -> message_pb2.PushObjectResponse:
        key, piece = request.object_id, request.object_content
        offset, size = _offset_and_size(context, len(piece))
        stored = self._grid.add_to_reply(request.node.node_id, key, offset, piece, size)
        return message_pb2.PushObjectResponse(stored=stored)

    def GetRun(self, request: object, context: grpc.ServicerContext) -> Any:
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "Only a current `fedprompt site` is served.")

    GetFab = ConfirmMessageReceived = RegisterNode = UnregisterNode = GetRun


def _offset_and_size(context: grpc.ServicerContext, whole: int) -> tuple[int, int]:
    """A site of an earlier release gives neither, and must get far enough to be told to upgrade."""
    headers = dict(context.invocation_metadata())
    return int(headers.get(OFFSET_HEADER, 0)), int(headers.get(SIZE_HEADER, whole))


def _online_seconds(heartbeat_seconds: float) -> float:
    """How long after a heartbeat a node counts as online."""
    return HEARTBEAT_PATIENCE * min(_MAX_HEARTBEAT_SECONDS, heartbeat_seconds)
