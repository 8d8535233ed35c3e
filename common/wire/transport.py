"""What the transports share: a message in the form that gRPC carries, and the base of our grids."""

import math
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Self

from flwr.app import Context, Message, RecordDict
from flwr.app.message.message import remove_content_from_message
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import message_pb2 as proto
from flwr.proto.node_pb2 import NodeInfo as NodeInfo
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedprompt.common.wire.messages import MOST_BYTES

# With room for the objects' headers.
MAX_SERIALIZED_BYTES = MOST_BYTES + 2**20
_MAX_OBJECTS = 1000
# Headers of a call that carries a piece of an object. A call without them carries all of it.
OFFSET_HEADER = "fedprompt-offset"
# In a download, the most bytes that are wanted. In an upload, the size of the whole object.
SIZE_HEADER = "fedprompt-size"
# A reply that arrives at least this fast is waited for, even past the deadline of its request.
MIN_BYTES_PER_SECOND = 2**14
# All studies are one run to Flower. Each request names its study.
_RUN_ID = 1


def set_task_identity() -> None:
    """Flower makes no request in a process that has not said which task it is."""
    TaskIdentity.task_id = TaskIdentity.run_id = _RUN_ID
    TaskIdentity.node_id = SUPERLINK_NODE_ID


def node_context(node: int) -> Context:
    """A new context for a node's app, with no state and no configuration."""
    return Context(_RUN_ID, node, {}, RecordDict(), {})


class BaseGrid(Grid):
    """A subclass gives its nodes, and pushes and pulls messages."""

    def __init__(self) -> None:
        set_task_identity()
        self._run = Run.create_empty(_RUN_ID)

    def serve(self, app: ServerApp) -> None:
        """Runs `app` on this grid until it returns."""
        app(self, node_context(SUPERLINK_NODE_ID))

    def reply_deadline(self, nodes: Collection[int]) -> float:
        """Until when, in `time.monotonic`, to wait for replies of `nodes` that are arriving."""
        return 0

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        ids = list(self.push_messages(messages))
        replies = list(self.pull_messages(ids))
        while len(replies) < len(ids) and time.monotonic() < deadline:
            time.sleep(0.05)
            replies += self.pull_messages(ids)
        return replies


class ReceivedObjects:
    """The objects, whole or begun, that one side has received. It outlasts a connection.

    An object's id is its hash, so a message that is sent again goes on where it broke off.
    The oldest make way once they are more than one message can hold.
    """

    def __init__(self) -> None:
        self._begun: dict[str, bytearray] = {}
        self._whole: dict[str, bytes] = {}
        self._sizes: dict[str, int] = {}

    def size(self, key: str) -> int:
        """How many of the object's bytes are here."""
        return self._sizes.get(key, 0)

    def get(self, key: str) -> bytes | None:
        """The object, if it is whole."""
        return self._whole.get(key)

    def add_piece(self, key: str, offset: int, piece: bytes, is_last: bool) -> bool:
        """False if it does not follow on the bytes that are here, or ends a damaged object."""
        if key in self._whole:
            return True
        if offset != self.size(key):
            return False
        content = self._begun.setdefault(key, bytearray())
        content += piece
        self.discard([key])
        if not is_last:
            self._begun[key] = content
        elif objects.get_object_id(whole := bytes(content)) == key:
            self._whole[key] = whole
        else:
            return False
        self._sizes[key] = len(content)
        while sum(self._sizes.values()) > MAX_SERIALIZED_BYTES or len(self._sizes) > _MAX_OBJECTS:
            self.discard([next(iter(self._sizes))])
        return key in self._sizes

    def discard(self, keys: Iterable[str]) -> None:
        for key in keys:
            for held in (self._begun, self._whole, self._sizes):
                held.pop(key, None)


@dataclass
class SerializedMessage:
    """A message as Flower's Fleet API carries it: a header, and a tree of objects named by hash."""

    header: proto.Message
    tree: proto.ObjectTree
    contents: dict[str, bytes] = field(default_factory=dict)
    missing: set[str] = field(default_factory=set)

    @classmethod
    def from_message(cls, message: Message) -> Self:
        with objects.no_object_id_recompute():
            header = message_to_proto(remove_content_from_message(message))
            header.metadata.message_id = message.object_id
            parts = objects.get_all_nested_objects(message)
            contents = {key: part.deflate() for key, part in parts.items()}
            return cls(header, objects.get_object_tree(message), contents)

    @classmethod
    def from_header(cls, header: proto.Message, tree: proto.ObjectTree) -> Self:
        """A message whose objects are still to be added."""
        missing = {part.object_id for part in objects.iterate_object_tree(tree)}
        if len(missing) > _MAX_OBJECTS:
            raise ValueError(f"a message may have {_MAX_OBJECTS} parts")
        return cls(header, tree, {}, missing)

    @property
    def id(self) -> str:
        return str(self.tree.object_id)

    def add_object(self, content: bytes) -> bool:
        """False for an object that is not part of this message, or would make it too large."""
        key = objects.get_object_id(content)
        size = len(content) + sum(map(len, self.contents.values()))
        if key in self.missing and size <= MAX_SERIALIZED_BYTES:
            self.contents[key] = content
            self.missing.remove(key)
        return key in self.contents

    def add_received(self, received: ReceivedObjects) -> None:
        """Adds those of its missing objects that have arrived whole."""
        for key in list(self.missing):
            if (content := received.get(key)) is not None:
                self.add_object(content)

    def to_message(self) -> Message:
        message = message_from_proto(self.header)
        message.content = self._deserialize_content()
        return message

    def to_reply(self, request: Self) -> Message:
        """Its sender is the node that `request` went to, whatever its own header says."""
        return Message(self._deserialize_content(), reply_to=message_from_proto(request.header))

    def _deserialize_content(self) -> RecordDict:
        """Empty where the objects make no message, which is then refused as any malformed one."""
        try:
            whole = inflate_object_from_contents(self.id, self.contents, keep_object_contents=True)
            return whole.content if isinstance(whole, Message) else RecordDict()
        except Exception:  # The other side chose these bytes, and Flower raises many kinds.
            return RecordDict()
