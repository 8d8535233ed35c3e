"""Flower's Fleet API, served from a `Link`. Flower's own SuperNode can connect to it too.

Unlike Flower's SuperLink it holds a site's call until there is work, so nobody polls.
"""

import hashlib
from functools import cache
from typing import Any, cast

import grpc
from flwr.app import Context, RecordDict
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import HEARTBEAT_PATIENCE, PUBLIC_KEY_HEADER, SUPERLINK_NODE_ID
from flwr.common.serde import run_to_proto
from flwr.proto import fab_pb2, heartbeat_pb2, message_pb2, run_pb2
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.fleet_pb2_grpc import FleetServicer, add_FleetServicer_to_server
from flwr.server.superlink.fleet.grpc_rere.node_auth_server_interceptor import (
    NodeAuthServerInterceptor,
)
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.grpc import generic_create_grpc_server
from flwr.supercore.interceptors import RpcErrorTranslationServerInterceptor
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from flwr.supercore.utils import get_metadata_bytes

from fedprompt.common.wire.kits import REVOKED, ServerKit
from fedprompt.common.wire.parcels import MOST_PARCEL_BYTES, Parcel
from fedprompt.server.deployment.link import Link

# A SuperNode wants a bundle for its run. Ours has no code, and a site of ours never asks for it.
_BUNDLE = b"""
[project]
name = "fedprompt"
version = "1.0.0"
description = "A fedprompt study"
license = "Apache-2.0"
[tool.flwr.app]
publisher = "fedprompt"
[tool.flwr.app.components]
serverapp = "fedprompt_bundle:server"
clientapp = "fedprompt_bundle:client"
"""
# All studies are one run to Flower. Their requests name them.
_RUN = 1
_HOLD_SECONDS = 5
_LONGEST_HEARTBEAT_SECONDS = 30
_KEEPALIVE_SECONDS = 30


def serve(link: Link, kit: ServerKit, address: str) -> grpc.Server:
    keys = (kit.authority.read_bytes(), kit.certificate.read_bytes(), kit.key.read_bytes())
    server = generic_create_grpc_server(
        (_Fleet(link), add_FleetServicer_to_server),
        address,
        max_message_length=MOST_PARCEL_BYTES,
        keepalive_time_ms=1000 * _KEEPALIVE_SECONDS,
        certificates=keys,
        interceptors=[
            RpcErrorTranslationServerInterceptor(),
            NodeAuthServerInterceptor(cast(Any, _Keys(link))),
        ],
    )
    server.start()
    return server


def server_context() -> Context:
    """Also lets this process make messages."""
    TaskIdentity.task_id = TaskIdentity.run_id = _RUN
    TaskIdentity.node_id = SUPERLINK_NODE_ID
    return Context(_RUN, SUPERLINK_NODE_ID, {}, RecordDict(), {})


class _Keys:
    """What Flower's check of a call's signature and node asks of a SuperLink's state."""

    def __init__(self, link: Link) -> None:
        self.get_node_id_by_public_key = link.node_of

    def state(self) -> "_Keys":
        return self


class _Fleet(FleetServicer):
    def __init__(self, link: Link) -> None:
        self._link = link

    def ActivateNode(
        self, request: fleet.ActivateNodeRequest, context: grpc.ServicerContext
    ) -> fleet.ActivateNodeResponse:
        # The key that signed the call. The request may name any.
        key = get_metadata_bytes(context.invocation_metadata(), PUBLIC_KEY_HEADER) or b""
        node = self._link.node_of(key)
        if node is None or not self._link.sign_in(node, _patience(request.heartbeat_interval)):
            details = REVOKED if key in self._link.revoked else None
            code = ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED
            raise FlowerError(code, "A key was refused.", public_details=details)
        return fleet.ActivateNodeResponse(node_id=node)

    def DeactivateNode(
        self, request: fleet.DeactivateNodeRequest, context: grpc.ServicerContext
    ) -> fleet.DeactivateNodeResponse:
        self._link.sign_out(request.node_id)
        return fleet.DeactivateNodeResponse()

    def SendNodeHeartbeat(
        self, request: heartbeat_pb2.SendNodeHeartbeatRequest, context: grpc.ServicerContext
    ) -> heartbeat_pb2.SendNodeHeartbeatResponse:
        self._link.heard_from(request.node.node_id, _patience(request.heartbeat_interval))
        return heartbeat_pb2.SendNodeHeartbeatResponse(success=True)

    def PullMessages(
        self, request: fleet.PullMessagesRequest, context: grpc.ServicerContext
    ) -> fleet.PullMessagesResponse:
        if (parcel := self._link.request_for(request.node.node_id, _HOLD_SECONDS)) is None:
            return fleet.PullMessagesResponse()
        return fleet.PullMessagesResponse(
            messages_list=[parcel.heading], message_object_trees=[parcel.tree]
        )

    def PullObject(
        self, request: message_pb2.PullObjectRequest, context: grpc.ServicerContext
    ) -> message_pb2.PullObjectResponse:
        parcel = self._link.request_for(request.node.node_id)
        content = parcel.objects.get(request.object_id, b"") if parcel else b""
        return message_pb2.PullObjectResponse(
            object_found=bool(content), object_available=bool(content), object_content=content
        )

    def ConfirmMessageReceived(
        self, request: message_pb2.ConfirmMessageReceivedRequest, context: grpc.ServicerContext
    ) -> message_pb2.ConfirmMessageReceivedResponse:
        return message_pb2.ConfirmMessageReceivedResponse()

    def PushMessages(
        self, request: fleet.PushMessagesRequest, context: grpc.ServicerContext
    ) -> fleet.PushMessagesResponse:
        reply = Parcel.announced(request.messages_list[0], request.message_object_trees[0])
        wanted, asked = sorted(reply.missing), reply.heading.metadata.reply_to_message_id
        is_awaited = self._link.begin_reply(request.node.node_id, asked, reply)
        return fleet.PushMessagesResponse(objects_to_push=wanted if is_awaited else [])

    def PushObject(
        self, request: message_pb2.PushObjectRequest, context: grpc.ServicerContext
    ) -> message_pb2.PushObjectResponse:
        stored = self._link.add_to_reply(request.node.node_id, request.object_content)
        return message_pb2.PushObjectResponse(stored=stored)

    def GetRun(
        self, request: run_pb2.GetRunRequest, context: grpc.ServicerContext
    ) -> run_pb2.GetRunResponse:
        run = Run.create_empty(_RUN)
        run.fab_id, run.fab_version = "fedprompt/fedprompt", "1.0.0"
        run.fab_hash, run.series_id = _bundle().hash_str, _RUN
        return run_pb2.GetRunResponse(run=run_to_proto(run))

    def GetFab(
        self, request: fab_pb2.GetFabRequest, context: grpc.ServicerContext
    ) -> fab_pb2.GetFabResponse:
        return fab_pb2.GetFabResponse(fab=_bundle())

    def RegisterNode(self, request: object, context: grpc.ServicerContext) -> Any:
        context.abort(grpc.StatusCode.PERMISSION_DENIED, "The coordinator's kit lists the sites.")

    UnregisterNode = RegisterNode


def _patience(heartbeat_seconds: float) -> float:
    """How long a node counts as online."""
    return HEARTBEAT_PATIENCE * min(_LONGEST_HEARTBEAT_SECONDS, heartbeat_seconds)


@cache
def _bundle() -> fab_pb2.Fab:
    content, _ = build_fab_from_files({"pyproject.toml": _BUNDLE})
    return fab_pb2.Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
