"""A packet as a Flower message, which travels as a tree of objects.

Each object takes two calls, and calls are most of what a message costs. So a packet of one piece can travel
in a short form, as a single object.
"""

import secrets
import zlib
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
)
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import (
    InflatableObject,
    get_all_nested_objects,
    get_object_head_values_from_object_content,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

from drod.exchange.messages import BadMessage
from drod.fleet.wire import Packet

PIECE_BYTES = 2**17
"""A piece takes 8 s at 128 kbit/s, and a link that drops loses only the piece that was under way."""

# Flower's arrays are left out, because one that lists a chunk many times takes any amount of memory.
_OBJECT_TYPES = {"Message", "RecordDict", "ConfigRecord"}
# The message, its table of records, the header, and a last piece that is not full.
_OTHER_OBJECTS = 4
_SAMPLE_BYTES = 2048


class Upload:
    """Flower is first told of the `envelope` and the `tree`, and answers with the objects that it lacks."""

    def __init__(self, packet: Packet, metadata: Metadata, may_be_short: bool = True) -> None:
        message = make_message(metadata, RecordDict({"header": ConfigRecord({"json": packet.header})}))
        root: InflatableObject = message
        if may_be_short and len(packet.body) <= PIECE_BYTES:
            root = _as_piece(packet.body, metadata)
            # Its content gives the message's id, which must be new each time.
            root.update(json=packet.header, nonce=secrets.token_bytes(16))
        else:
            for piece, start in enumerate(range(0, len(packet.body), PIECE_BYTES)):
                message.content[str(piece)] = _as_piece(packet.body[start : start + PIECE_BYTES], metadata)
        with no_object_id_recompute():
            self.envelope = message_to_proto(remove_content_from_message(message))
            self.envelope.metadata.message_id = self.id = root.object_id
            self.tree = get_object_tree(root)
            self._objects = get_all_nested_objects(root)

    def in_order(self, lacking: Iterable[str]) -> list[str]:
        """The ids in `lacking`, in the order in which a `Download` asks for them."""
        wanted = set(lacking)
        return [name for name in object_ids(self.tree) if name in wanted]

    def request(self, name: str, node: Node, session: str) -> PushObjectRequest:
        run = self.envelope.metadata.run_id
        content = self._objects[name].deflate()
        return PushObjectRequest(
            node=node, run_id=run, object_id=name, object_content=content, session_id=session
        )


class CutShort(BadMessage):
    """Flower has dropped the packet: it was withdrawn, or no piece of it came for three minutes."""


def object_ids(tree: ObjectTree) -> list[str]:
    return list(dict.fromkeys(part.object_id for part in iterate_object_tree(tree)))


def has_several_pieces(tree: ObjectTree) -> bool:
    return len(object_ids(tree)) > _OTHER_OBJECTS


@dataclass
class Download:
    """Fetches a packet without blocking. Flower's own download would let one client outlast a deadline."""

    tree: ObjectTree
    call: Callable[[PullObjectRequest], PullObjectResponse]
    node: Node
    run_id: int
    limit: int
    contents: dict[str, bytes] = field(default_factory=dict)
    """The objects that have come, by id."""
    _bytes: int = 0

    def is_oversized(self) -> bool:
        """Judging by the number of its pieces."""
        most = self.limit // PIECE_BYTES + _OTHER_OBJECTS
        return len(list(islice(iterate_object_tree(self.tree), most + 1))) > most

    def missing(self) -> list[str]:
        if self.is_oversized():
            raise self._oversized()
        return [name for name in object_ids(self.tree) if name not in self.contents]

    def fetch(self, name: str) -> bool:
        """Whether that object has come. Several threads may call this."""
        pulled = self.call(PullObjectRequest(node=self.node, run_id=self.run_id, object_id=name))
        if not pulled.object_found:
            raise CutShort("was cut short")
        if pulled.object_available:
            self.contents[name] = content = pulled.object_content
            self._bytes += len(content)
            if self._bytes > self.limit:
                raise self._oversized()
        return pulled.object_available

    def advance(self) -> Packet | None:
        """Fetch what has arrived. Returns the packet once that is all of it, and then holds nothing."""
        if not all(map(self.fetch, self.missing())):
            return None
        try:
            header, pieces = self._parts()
        except BadMessage:
            raise
        except Exception as error:  # whatever bytes a peer sends, they must not end this process
            raise BadMessage("cannot be read") from error
        if sum(map(len, pieces)) > self.limit:  # equal pieces travel once
            raise self._oversized()
        return Packet(header, b"".join(pieces))

    def _parts(self) -> tuple[str, list[bytes]]:
        types = {get_object_head_values_from_object_content(content)[0] for content in self.contents.values()}
        if types - _OBJECT_TYPES:
            raise ValueError("other objects")
        message = inflate_object_from_contents(self.tree.object_id, self.contents)
        self.contents.clear()
        if isinstance(message, ConfigRecord):
            records = {"header": message, "0": message}
        else:
            assert isinstance(message, Message)
            records = dict(message.content.config_records)
        header = records["header"]["json"]
        if len(records) > self.limit // PIECE_BYTES + _OTHER_OBJECTS:  # before any is inflated
            raise self._oversized()
        if not isinstance(header, str):
            raise ValueError("other values")
        return header, [_piece(records[str(piece)]) for piece in range(len(records) - 1)]

    def _oversized(self) -> BadMessage:
        return BadMessage(f"is oversized, past the limit of {self.limit:,} bytes")


def _as_piece(content: bytes, metadata: Metadata) -> ConfigRecord:
    """Flower names a piece by its content, so one that is sent again is known to be there already.

    With the sender in it, one client's upload cannot complete another's.
    """
    # The frozen learner's sums shrink to about half. Weights do not, and a sample spares them the time.
    sample = content[-_SAMPLE_BYTES:]
    shrinks = len(zlib.compress(sample, 1)) < 0.7 * len(sample)
    form, stored = ("deflated", zlib.compress(content, 1)) if shrinks else ("bytes", content)
    return ConfigRecord({form: stored, "from": str(metadata.src_node_id)})


def _piece(record: ConfigRecord) -> bytes:
    if not isinstance(value := record.get("deflated", record.get("bytes")), bytes):
        raise ValueError("other values")
    return zlib.decompressobj().decompress(value, PIECE_BYTES) if "deflated" in record else value
