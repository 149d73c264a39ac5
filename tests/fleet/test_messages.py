"""Packets as Flower's objects, without a network."""

import pickle
import zlib

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Metadata, RecordDict
from flwr.app.message import make_message
from flwr.proto.message_pb2 import PullObjectResponse
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
)

from drod.exchange.messages import BadMessage
from drod.exchange.payload import to_arrays
from drod.fleet.flower.messages import PIECE_BYTES, Download, Upload, _piece, object_ids
from drod.fleet.wire import Packet, Result, pack, unpack

METADATA = Metadata(1, "", 2, 1, "", "", 0.0, 1.0, "query")


class Shelf:
    def __init__(self, packet, may_be_short=True):
        upload, self.contents, self.pulls = Upload(packet, METADATA, may_be_short), {}, 0
        self.tree = upload.tree
        for name in object_ids(upload.tree):
            self.contents[name] = upload.request(name, Node(), "").object_content

    def pull(self, request):
        self.pulls += 1
        content = self.contents.get(request.object_id)
        return PullObjectResponse(object_found=True, object_available=bool(content), object_content=content)

    def download(self, limit):
        return Download(self.tree, self.pull, Node(), 1, limit)


def test_tensors_arrive_in_their_order_and_a_download_never_blocks():
    tensors = {"z": np.arange(PIECE_BYTES // 8 + 5), "a": np.array(True), "m": np.arange(6.0).reshape(3, 2).T}
    shelf = Shelf(pack("ticket", Result(examples=3), tensors))
    download, late = shelf.download(2 * PIECE_BYTES), shelf.contents.pop(shelf.tree.object_id)
    assert download.advance() is None
    shelf.contents[shelf.tree.object_id] = late
    unpacked = unpack(download.advance())
    assert (unpacked.request_id, unpacked.message, list(unpacked.arrays)) == (
        "ticket",
        Result(examples=3),
        ["z", "a", "m"],
    )
    assert all(np.array_equal(unpacked.arrays[name], tensor) for name, tensor in tensors.items())


@pytest.mark.parametrize(
    ("size", "may_be_short", "pulls"),
    [(0, True, 1), (PIECE_BYTES, True, 1), (9, False, 4), (PIECE_BYTES + 1, True, 5)],
)
def test_a_packet_of_one_piece_can_take_one_call(size, may_be_short, pulls):
    shelf = Shelf(packet := Packet("header", np.random.default_rng(0).bytes(size)), may_be_short)
    assert (shelf.download(2 * PIECE_BYTES).advance(), shelf.pulls) == (packet, pulls)


def test_equal_short_packets_are_two_messages():
    assert Upload(Packet("", b""), METADATA).id != Upload(Packet("", b""), METADATA).id


def test_a_plugins_bfloat16_tensor_arrives_as_float32():
    arrays = to_arrays({"answer": torch.tensor([1.5, -3], dtype=torch.bfloat16)})
    arrived = unpack(pack("id", Result(), arrays)).arrays["answer"]
    assert (arrived.dtype, arrived.tolist()) == (np.float32, [1.5, -3])


def test_an_oversized_packet_is_refused_unread_if_its_pieces_give_it_away():
    shelf = Shelf(Packet("", np.random.default_rng(0).bytes(2 * PIECE_BYTES)))
    with pytest.raises(BadMessage, match="oversized, past the limit of 1,000 bytes"):
        shelf.download(1000).advance()
    assert shelf.pulls == 0


@pytest.mark.parametrize("body", [bytes(2000), bytes(3 * PIECE_BYTES)], ids=["one piece", "equal pieces"])
def test_an_oversized_packet_is_refused_however_it_is_cut(body):
    with pytest.raises(BadMessage, match="oversized"):
        Shelf(Packet("", body)).download(len(body) - 1).advance()


def test_many_equal_pieces_are_refused_as_oversized_before_they_are_inflated():
    with pytest.raises(BadMessage, match="oversized"):
        Shelf(Packet("", bytes(20 * PIECE_BYTES))).download(2 * PIECE_BYTES).advance()


def test_flowers_arrays_are_not_unpacked():
    shelf = Shelf(Packet("", b""))
    message = make_message(METADATA, RecordDict({"header": ArrayRecord({"a": Array(np.zeros(1))})}))
    shelf.tree = get_object_tree(message)
    shelf.contents = {name: part.deflate() for name, part in get_all_nested_objects(message).items()}
    with pytest.raises(BadMessage, match="cannot be read") as caught:
        shelf.download(4 * PIECE_BYTES).advance()
    assert str(caught.value.__cause__) == "other objects"


@pytest.mark.parametrize(
    "packet",
    [
        Packet("[]", b""),
        Packet("[" * 100_000, b""),
        pack("", Result())._replace(body=pickle.dumps({"a": 1})),
        pack("", Result(), {"a": np.zeros(1, dtype=np.float16)}),
        pack("", Result(), {"a": np.zeros(1)})._replace(body=pack("", Result()).body),
    ],
    ids=["no table", "deep", "pickle", "other dtype", "missing tensor"],
)
def test_what_is_not_a_packet_is_refused(packet):
    with pytest.raises(BadMessage, match="cannot be read"):
        unpack(packet)


def test_a_piece_is_deflated_only_if_that_pays_and_never_inflates_past_its_size():
    sums = np.random.default_rng(0).integers(0, 2**20, PIECE_BYTES // 4) / 2**28
    for body, share in ((sums.tobytes(), 0.6), (np.random.default_rng(0).bytes(2 * PIECE_BYTES), 1.01)):
        shelf = Shelf(Packet("", body))
        assert sum(map(len, shelf.contents.values())) < share * len(body)
        assert shelf.download(4 * PIECE_BYTES).advance().body == body
    assert len(_piece(ConfigRecord({"deflated": zlib.compress(bytes(9 * PIECE_BYTES))}))) == PIECE_BYTES
