"""A message as Flower's Fleet API carries it: a heading, and a tree of objects named by hash."""

from dataclasses import dataclass, field

from flwr.app import Message, RecordDict
from flwr.app.message.message import remove_content_from_message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import message_pb2 as proto
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_id,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

from fedprompt.common.wire.messages import MOST_BYTES

# With room for the objects' headers.
MOST_PARCEL_BYTES = MOST_BYTES + 2**20
_MOST_OBJECTS = 1000


@dataclass
class Parcel:
    heading: proto.Message
    tree: proto.ObjectTree
    objects: dict[str, bytes] = field(default_factory=dict)
    missing: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, message: Message) -> "Parcel":
        with no_object_id_recompute():
            heading = message_to_proto(remove_content_from_message(message))
            heading.metadata.message_id = message.object_id
            objects = {key: part.deflate() for key, part in get_all_nested_objects(message).items()}
            return cls(heading, get_object_tree(message), objects)

    @classmethod
    def announced(cls, heading: proto.Message, tree: proto.ObjectTree) -> "Parcel":
        """Its objects are still to be added."""
        missing = {part.object_id for part in iterate_object_tree(tree)}
        if len(missing) > _MOST_OBJECTS:
            raise ValueError(f"a message may have {_MOST_OBJECTS} parts")
        return cls(heading, tree, {}, missing)

    @property
    def id(self) -> str:
        return str(self.tree.object_id)

    def add(self, content: bytes) -> bool:
        """False for an object that is none of this parcel's, or would make it too large."""
        key = get_object_id(content)
        size = len(content) + sum(map(len, self.objects.values()))
        if key in self.missing and size <= MOST_PARCEL_BYTES:
            self.objects[key] = content
            self.missing.remove(key)
        return key in self.objects

    def opened(self) -> Message:
        message = message_from_proto(self.heading)
        message.content = self._content()
        return message

    def opened_as_reply_to(self, request: "Parcel") -> Message:
        """Who sent it follows from the request, whatever its heading says."""
        return Message(self._content(), reply_to=message_from_proto(request.heading))

    def _content(self) -> RecordDict:
        """Empty where the objects make no message, which is then refused as any malformed one."""
        try:
            whole = inflate_object_from_contents(self.id, self.objects, keep_object_contents=True)
            return whole.content if isinstance(whole, Message) else RecordDict()
        except Exception:  # The other side chose these bytes, and Flower raises many kinds.
            return RecordDict()
