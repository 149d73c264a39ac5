"""A packet as a Flower message, which travels as a tree of objects."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice

from flwr.app import ConfigRecord, Message, Metadata, RecordDict
from flwr.app.message import make_message, remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto.message_pb2 import (
    ObjectTree,
    PullObjectRequest,
    PullObjectResponse,
    PushObjectRequest,
    PushObjectResponse,
)
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_head_values_from_object_content,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_protobuf_utils import make_push_object_fn_protobuf
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents, push_objects

from drod.fleet.wire import BadPacket, Packet

PIECE_BYTES = 4 * 2**20

# Flower's arrays are left out, because one that lists a chunk many times takes any amount of memory.
_OBJECT_TYPES = {"Message", "RecordDict", "ConfigRecord"}
# The message, its table of records, the header, and a last piece that is not full.
_OTHER_OBJECTS = 4


class Upload:
    """Flower is first told of the `envelope` and the `tree`, and answers with the objects that it lacks."""

    def __init__(self, packet: Packet, metadata: Metadata) -> None:
        content = RecordDict({"header": ConfigRecord({"json": packet.header})})
        for piece, start in enumerate(range(0, len(packet.body), PIECE_BYTES)):
            # Flower keeps equal pieces once. That suits requests, but among replies it would let one
            # client's upload complete another's, which then fails.
            piece_bytes = packet.body[start : start + PIECE_BYTES]
            content[str(piece)] = ConfigRecord({"bytes": piece_bytes, "for": metadata.reply_to_message_id})
        message = make_message(metadata, content)
        with no_object_id_recompute():
            self.envelope = message_to_proto(remove_content_from_message(message))
            self.envelope.metadata.message_id = self.id = message.object_id
            self.tree, self._objects = get_object_tree(message), get_all_nested_objects(message)

    def push(
        self,
        call: Callable[[PushObjectRequest], PushObjectResponse],
        node: Node,
        session: str,
        lacking: Iterable[str],
    ) -> None:
        push = make_push_object_fn_protobuf(call, node, self.envelope.metadata.run_id, session)
        push_objects(self._objects, push, object_ids_to_push=set(lacking))


@dataclass
class Download:
    """Fetches a packet without blocking. Flower's own download would let one client outlast a deadline."""

    tree: ObjectTree
    call: Callable[[PullObjectRequest], PullObjectResponse]
    node: Node
    run_id: int
    limit: int
    _contents: dict[str, bytes] = field(default_factory=dict)

    def advance(self) -> Packet | None:
        """Fetch what has arrived. Returns the packet once that is all of it."""
        most = self.limit // PIECE_BYTES + _OTHER_OBJECTS
        if len(objects := list(islice(iterate_object_tree(self.tree), most + 1))) > most:
            raise self._oversized()
        for name in (part.object_id for part in objects if part.object_id not in self._contents):
            pulled = self.call(PullObjectRequest(node=self.node, run_id=self.run_id, object_id=name))
            if not pulled.object_found:
                raise BadPacket("was cut short")
            if not pulled.object_available:
                return None
            self._contents[name] = pulled.object_content
            if sum(map(len, self._contents.values())) > self.limit:
                raise self._oversized()
        try:
            header, pieces = self._parts()
        except Exception as error:  # whatever bytes a peer sends, they must not end this process
            raise BadPacket("cannot be read") from error
        if sum(map(len, pieces)) > self.limit:  # equal pieces travel once
            raise self._oversized()
        return Packet(header, b"".join(pieces))

    def _parts(self) -> tuple[str, list[bytes]]:
        types = {get_object_head_values_from_object_content(one)[0] for one in self._contents.values()}
        if types - _OBJECT_TYPES:
            raise ValueError("other objects")
        message = inflate_object_from_contents(self.tree.object_id, self._contents)
        assert isinstance(message, Message)
        records = message.content.config_records
        header = records["header"]["json"]
        values = [records[str(piece)]["bytes"] for piece in range(len(records) - 1)]
        pieces = [value for value in values if isinstance(value, bytes)]
        if not isinstance(header, str) or len(pieces) < len(values):
            raise ValueError("other values")
        return header, pieces

    def _oversized(self) -> BadPacket:
        return BadPacket(f"is oversized, past the limit of {self.limit:,} bytes")
