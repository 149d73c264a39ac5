"""What server and client write to each other: a letter in JSON, and tensors in safetensors' layout."""

import importlib.metadata
import json
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from drod.federated.messages import Kind
from drod.methods.clock import Clock
from drod.nn.model import Ladder
from drod.nn.tensors import Tensors
from drod.runs.tensor_file import snapshot

WIRE_FORMAT = 1
MAX_HEADER_BYTES = 4 * 2**20
CURRENT_CLASSES = "classes/current"
"""Where a request's `Classes.current` travels among its tensors."""

_DTYPES = (torch.float32, torch.float64, torch.int64, torch.bool)

RunId = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
Name = Annotated[str, Field(min_length=1)]


class _Letter(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Greeting(_Letter):
    """Opens each connection. A client answers with its `Census`, or a `Refusal`."""

    type: Literal["greeting"] = "greeting"
    name: str
    settings: dict[str, Any]
    plugin_digests: tuple[str, ...]


class Census(_Letter):
    type: Literal["census"] = "census"
    classes: tuple[Name, ...] = ()
    """Those of which the client has training images."""
    tasks: dict[Name, Annotated[tuple[Name, ...], Field(min_length=1)]] = {}
    """The classes of each task, in order of arrival, if the client's data names tasks."""
    fingerprint: str = ""


class Plan(_Letter):
    """What the server made of the censuses. It holds for the whole run."""

    type: Literal["plan"] = "plan"
    run: RunId
    ancestors: tuple[RunId, ...] = ()
    """The runs that this one extends, the latest first."""
    classes: tuple[str, ...]
    tasks: tuple[tuple[int, ...], ...]
    first_task: int = 0
    """The tasks before this one are the ancestors'."""
    task_names: tuple[str, ...] = ()
    """From `first_task` on, if the clients' data names tasks."""
    budgets: tuple[float, ...]
    ladder: Ladder


class Work(_Letter):
    """A `Request`, less its tensors."""

    type: Literal["work"] = "work"
    kind: Kind
    clock: Clock
    step: int
    """How many exchanges came before this one in its round."""
    old_classes: int
    seen_classes: int
    tier: int
    threshold: float


class Scoring(_Letter):
    """Asks for `Counts` of the enclosed model on the first `tasks` tasks."""

    type: Literal["scoring"] = "scoring"
    tier: int
    tasks: int


class Farewell(_Letter):
    """Encloses the client's final tier."""

    type: Literal["farewell"] = "farewell"


class Done(_Letter):
    type: Literal["done"] = "done"
    examples: Annotated[int, Field(ge=0, le=10**9)] = 0
    loss: float = 0.0


class Refusal(_Letter):
    """From either side: the two cannot work together."""

    type: Literal["refusal"] = "refusal"
    reason: str


Letter = Greeting | Census | Plan | Work | Scoring | Farewell | Done | Refusal


class Parcel(NamedTuple):
    header: str
    body: bytes


class Opened(NamedTuple):
    ticket: str
    """Chosen by the server and echoed by the client, which ties a reply to its request."""
    letter: Letter
    tensors: Tensors


class BadParcel(Exception):
    """The message completes the sentence "The reply ..."."""


class OtherVersion(BadParcel):
    pass


def to_body(tensors: Tensors) -> bytes:
    return safetensors.torch.save(snapshot(tensors))


def pack(ticket: str, letter: Letter, tensors: Tensors | None = None, body: bytes | None = None) -> Parcel:
    """`body` is the `to_body` of `tensors`, if several parcels share it."""
    tensors = tensors or {}
    header = {
        "format": WIRE_FORMAT,
        "drod": own_version(),
        "ticket": ticket,
        "letter": letter.model_dump(),
        # safetensors keeps no order, and the order of a sum over tensors sets its rounding.
        "names": list(tensors),
    }
    return Parcel(json.dumps(header), to_body(tensors) if body is None else body)


def unpack(parcel: Parcel) -> Opened:
    try:
        header = json.loads(parcel.header)
        version = str(header["drod"])[:40]
        if header["format"] != WIRE_FORMAT or version.split(".")[:2] != own_version().split(".")[:2]:
            raise OtherVersion(f"comes from drod {version}, which cannot work with drod {own_version()}")
        loaded = safetensors.torch.load(parcel.body)
        if sorted(header["names"]) != sorted(loaded) or any(t.dtype not in _DTYPES for t in loaded.values()):
            raise ValueError("other tensors")
        # Cloned for their alignment.
        tensors = {name: loaded[name].clone() for name in header["names"]}
        return Opened(str(header["ticket"]), _letters().validate_python(header["letter"]), tensors)
    except BadParcel:
        raise
    except Exception as error:  # whatever bytes a peer sends, they must not end this process
        raise BadParcel("cannot be read") from error


@cache
def own_version() -> str:
    return importlib.metadata.version("drod")


@cache
def _letters() -> TypeAdapter[Letter]:
    return TypeAdapter(Annotated[Letter, Field(discriminator="type")])
