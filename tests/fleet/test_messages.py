"""Parcels as Flower's objects, without a network."""

import pickle

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Metadata, RecordDict
from flwr.app.message import make_message
from flwr.proto.message_pb2 import PullObjectResponse, PushObjectResponse
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
)

from drod.fleet.flower.messages import PIECE_BYTES, Download, Upload
from drod.fleet.wire import BadParcel, Done, Parcel, pack, unpack

METADATA = Metadata(1, "", 2, 1, "", "", 0.0, 1.0, "query")


class Shelf:
    def __init__(self, parcel):
        upload, self.contents, self.pulls = Upload(parcel, METADATA), {}, 0
        self.tree = upload.tree
        upload.push(self.push, Node(), "", [part.object_id for part in iterate_object_tree(upload.tree)])

    def push(self, request):
        self.contents[request.object_id] = request.object_content
        return PushObjectResponse(stored=True)

    def pull(self, request):
        self.pulls += 1
        content = self.contents.get(request.object_id)
        return PullObjectResponse(object_found=True, object_available=bool(content), object_content=content)

    def download(self, limit):
        return Download(self.tree, self.pull, Node(), 1, limit)


def test_tensors_arrive_in_their_order_and_a_download_never_blocks():
    tensors = {"z": torch.rand(PIECE_BYTES // 4 + 5), "a": torch.tensor([True]), "m": torch.rand(3, 2).T}
    shelf = Shelf(pack("ticket", Done(examples=3), tensors))
    download, late = shelf.download(2 * PIECE_BYTES), shelf.contents.pop(shelf.tree.object_id)
    assert download.advance() is None
    shelf.contents[shelf.tree.object_id] = late
    opened = unpack(download.advance())
    assert (opened.ticket, opened.letter, list(opened.tensors)) == (
        "ticket",
        Done(examples=3),
        ["z", "a", "m"],
    )
    assert all(opened.tensors[name].equal(tensor) for name, tensor in tensors.items())


def test_an_oversized_parcel_is_refused_unread_if_its_pieces_give_it_away():
    shelf = Shelf(Parcel("", np.random.default_rng(0).bytes(2 * PIECE_BYTES)))
    with pytest.raises(BadParcel, match="oversized, past the limit of 1,000 bytes"):
        shelf.download(1000).advance()
    assert shelf.pulls == 0


@pytest.mark.parametrize("body", [bytes(2000), bytes(3 * PIECE_BYTES)], ids=["one piece", "equal pieces"])
def test_an_oversized_parcel_is_refused_however_it_is_cut(body):
    with pytest.raises(BadParcel, match="oversized"):
        Shelf(Parcel("", body)).download(len(body) - 1).advance()


def test_flowers_arrays_are_not_unpacked():
    shelf = Shelf(Parcel("", b""))
    message = make_message(METADATA, RecordDict({"header": ArrayRecord({"a": Array(np.zeros(1))})}))
    shelf.tree = get_object_tree(message)
    shelf.contents = {name: part.deflate() for name, part in get_all_nested_objects(message).items()}
    with pytest.raises(BadParcel, match="cannot be read") as caught:
        shelf.download(4 * PIECE_BYTES).advance()
    assert str(caught.value.__cause__) == "other objects"


@pytest.mark.parametrize(
    "parcel",
    [
        Parcel("[]", b""),
        Parcel("[" * 100_000, b""),
        pack("", Done())._replace(body=pickle.dumps({"a": 1})),
        pack("", Done(), {"a": torch.zeros(1, dtype=torch.float16)}),
        pack("", Done(), {"a": torch.zeros(1)})._replace(body=pack("", Done()).body),
    ],
    ids=["no table", "deep", "pickle", "other dtype", "missing tensor"],
)
def test_what_is_not_a_parcel_is_refused(parcel):
    with pytest.raises(BadParcel, match="cannot be read"):
        unpack(parcel)
