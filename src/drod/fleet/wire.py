"""The messages that only a real fleet has, and how every message is sent.

A message is a JSON header, with its arrays as safetensors. The questions about images are in `exchange`.
"""

import importlib.metadata
import json
from functools import cache
from typing import Annotated, Literal, NamedTuple

import numpy as np
import safetensors.numpy
from pydantic import Field, JsonValue, TypeAdapter

from drod.exchange.messages import BadMessage, ClassList, Message, Name, Plan, Question, RunId
from drod.exchange.orders import BatchId, Count, LostBatch, Memo, Orders, Sealed, Summary
from drod.privacy.fixed_point import Arrays

WIRE_FORMAT = 3
MAX_HEADER_BYTES = 4 * 2**20

_DTYPES = (np.float32, np.float64, np.int64, np.int8, np.uint8, np.uint32, np.uint64, np.bool_)

SumId = Annotated[str, Field(pattern=r"^[0-9a-f]{8,16}-[a-z0-9-]{1,60}$")]
Hex = Annotated[str, Field(pattern=r"^([0-9a-f]{2}){1,64}$")]


class Handshake(Message):
    """Opens each connection. A client answers with its `ClassList`, a `Report` or a `Refusal`."""

    type: Literal["handshake"] = "handshake"
    name: str
    settings: dict[str, JsonValue]
    plugin_digests: tuple[str, ...]
    orders: Orders | None = None
    """Under `--watch`."""


class Report(Message):
    """A watching client's answer to the handshake. It connects anew whenever that would change."""

    type: Literal["report"] = "report"
    version: Count = 0
    run: RunId | None = None
    """These two are of its `model.onnx`."""
    folder_fault: Literal["", "unreadable", "empty"] = ""
    ready: tuple[Count, ...] = ()
    """The tiers for whose totals it has changes: under privacy, only if those are enough for an update."""

    retries: dict[BatchId, Count] = Field(default_factory=dict)
    """The batches that it could try again now, each with the tier for that."""

    erasing: tuple[Count, ...] = ()
    """The tiers from which a forgotten photo is to go at once."""

    rebuild: tuple[Count, ...] = ()
    """Those from which a photo must go whose features it no longer has."""

    sealed: Summary | None = None
    """Its batch in the update under way."""

    # Without privacy.
    waiting: dict[Name, Count] = Field(default_factory=dict)
    """The photos of each class."""

    waited: Annotated[float, Field(ge=0, le=1e11)] = 0
    """Seconds since the first of them came."""

    arriving: Count = 0
    """Files that are still changing, or not read yet."""

    learnt: Count | None = None
    unusable: Count = 0
    """Files that cannot be read, have no one class, or have no usable features."""

    set_aside: dict[int, Count] = Field(default_factory=dict)
    """By number, the photos in each batch outside the model that have not been corrected since."""

    # With privacy.
    waits: tuple[Literal["new photos", "corrections", "erasures", "retired photos"], ...] = ()
    """What it has for a secure total to hide."""

    steps: Count = 0
    """With noise, its waiting photos in units of `counting_step`."""

    # What the server's record must take over.
    memo: Memo | None = None
    """Its own, if that is ahead of the server's."""

    lost: tuple[LostBatch, ...] = ()
    lacks: tuple[BatchId, ...] = ()
    """The batches of which it needs the server's copies. Until it has those, it reports on no other."""

    copies: dict[BatchId, Sealed] = Field(default_factory=dict)
    forgotten: Sealed = ""
    """These two are for the server to keep."""

    corrected: tuple[BatchId, ...] = ()
    """The batches outside the model of which nothing is left to learn."""

    outdated: tuple[BatchId, ...] = ()
    unrepeatable: tuple[BatchId, ...] = ()
    """Fixed batches that must not enter the model as they are, and those that it cannot send again."""


class FileRequest(Message):
    """A client's answer to the plan, or to a `File`, while it lacks one of its encoders."""

    type: Literal["file request"] = "file request"
    name: str


class File(Message):
    """The file that the client asked for is attached, as the bytes `content`."""

    type: Literal["file"] = "file"


class Contribute(Message):
    """Begins a secure sum of the replies to `question`. A client answers with its public `keys`."""

    type: Literal["contribute"] = "contribute"
    sum: SumId
    question: Annotated[Question, Field(discriminator="type")]


class ShareSecrets(Message):
    """The reply has the encrypted shares for each client, as `shares/NAME`."""

    type: Literal["share secrets"] = "share secrets"
    sum: SumId
    keys: dict[Name, tuple[Hex, Hex]]


class SendMasked(Message):
    type: Literal["send masked"] = "send masked"
    sum: SumId
    shares: dict[Name, Hex]
    """By sender."""


class Unmask(Message):
    """The reply has a share of one secret of each client, as `shares/NAME`."""

    type: Literal["unmask"] = "unmask"
    sum: SumId
    contributors: tuple[Name, ...]


class FinalModel(Message):
    """Ends the run. The client's tier of the final model is attached, under `model/`."""

    type: Literal["final model"] = "final model"
    version: int = 0
    """Under `--watch`, where a `model_patch` is attached too, under `onnx/`, and the client stays."""


class Result(Message):
    """A client's reply to a question or a step, with any arrays attached."""

    type: Literal["result"] = "result"
    examples: Count = 0
    loss: float = 0.0
    abstains: Literal["", "no images", "out of range", "restarted", "refuses"] = ""
    """Why it takes no further part in a secure sum."""


class Refusal(Message):
    """From either side: the two cannot work together."""

    type: Literal["refusal"] = "refusal"
    reason: str


SecureStep = ShareSecrets | SendMasked | Unmask
Joining = Handshake | ClassList | Report | Plan | FileRequest | File
AnyMessage = Joining | Question | Contribute | SecureStep | FinalModel | Result | Refusal


class Packet(NamedTuple):
    """A serialised message."""

    header: str
    body: bytes


class Unpacked(NamedTuple):
    request_id: str
    """Chosen by the server and repeated by the client, which ties a reply to its request."""
    message: AnyMessage
    arrays: Arrays


def to_body(arrays: Arrays) -> bytes:
    return safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})


def pack(
    request_id: str, message: AnyMessage, arrays: Arrays | None = None, body: bytes | None = None
) -> Packet:
    """`body` is the `to_body` of `arrays`, if several packets share it."""
    arrays = arrays or {}
    header = {
        "format": WIRE_FORMAT,
        "drod": own_version(),
        "request": request_id,
        "message": message.model_dump(),
        # safetensors keeps no order, and the order of a sum over tensors sets its rounding.
        "names": list(arrays),
    }
    return Packet(json.dumps(header), to_body(arrays) if body is None else body)


def unpack(packet: Packet) -> Unpacked:
    """Raises `BadMessage` for a packet of another release, and for anything that is no packet."""
    try:
        header = json.loads(packet.header)
        if (version := str(header["drod"])[:40]) != own_version() or header["format"] != WIRE_FORMAT:
            raise BadMessage(
                f"comes from drod {version}, and this machine has drod {own_version()}. "
                "Install the same release on the server and on every client"
            )
        loaded = safetensors.numpy.load(packet.body)
        if sorted(header["names"]) != sorted(loaded):
            raise ValueError("other arrays")
        if any(array.dtype not in _DTYPES for array in loaded.values()):
            raise ValueError("other types")
        arrays = {name: loaded[name] for name in header["names"]}
        return Unpacked(str(header["request"]), _messages().validate_python(header["message"]), arrays)
    except BadMessage:
        raise
    except Exception as error:  # whatever bytes a peer sends, they must not end this process
        raise BadMessage("cannot be read") from error


@cache
def own_version() -> str:
    return importlib.metadata.version("drod")


@cache
def _messages() -> TypeAdapter[AnyMessage]:
    return TypeAdapter(Annotated[AnyMessage, Field(discriminator="type")])
