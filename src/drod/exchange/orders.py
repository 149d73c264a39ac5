"""Under `--watch`: what the server and a client tell each other of its batches, at each handshake."""

from typing import Annotated, Literal

from pydantic import Field

from drod.exchange.messages import BatchName, Index, Message, Name, RunId

BatchId = Annotated[str, Field(pattern=r"^[0-9a-f]{8}-[0-9a-f]{1,16}$")]
"""Drawn by the client, and never used for other photos. A batch's number is only for people."""

Count = Annotated[int, Field(ge=0, le=10**9)]
Sealed = Annotated[str, Field(pattern=r"^[A-Za-z0-9+/=]*$")]
"""A part of a client's record that only the client can read, in Base64."""

BatchState = Literal["learnt", "to remove", "held", "set aside", "to retry", "discarded", "replaced"]
"""A replaced batch has no say any more: its photos were corrected, or go into other batches."""

Purpose = Literal["learn", "erase", "rebuild", "remove", "edit classes"]
"""Of an update. To rebuild is to make one tier's totals anew, from all that its clients hold."""


class Memo(Message):
    """What every client keeps for the server, which thus regains it after a restore."""

    version: Count = 0
    batch: Count = 0
    """The highest numbers that were ever used."""

    erasures: dict[Name, Count] = Field(default_factory=dict)
    """For each client, the last version that took out a photo which it had forgotten."""

    aliases: dict[Name, Name | None] = Field(default_factory=dict)
    edits: Count = 0
    """How often `aliases` has changed."""

    def merged(self, other: "Memo") -> "Memo":
        later = other if other.edits > self.edits else self
        return Memo(
            version=max(self.version, other.version),
            batch=max(self.batch, other.batch),
            erasures={
                name: max(self.erasures.get(name, 0), other.erasures.get(name, 0))
                for name in self.erasures | other.erasures
            },
            aliases=later.aliases,
            edits=later.edits,
        )


class Summary(Message):
    """What a client tells of one batch. Under privacy, all its counts are 0."""

    id: BatchId
    origin: BatchId
    """The id of the batch that this one is a retry of, or else its own."""

    tier: Index
    classes: dict[Name, Count] = Field(default_factory=dict)
    """The training photos that each class gains."""

    held_out: Count = 0
    corrected: Count = 0
    """How many of all those were in the model under another class."""

    taken_out: Count = 0
    moved_from: tuple[Name, ...] = ()
    """The classes that its corrections take photos from."""

    changes_model: bool = False
    erases: bool = False
    """Whether it takes out a forgotten photo."""

    doubt: Annotated[str, Field(max_length=2000)] = ""
    total: Index = 0
    members: tuple[Name, ...] = ()
    """As in `Share`."""


class LostBatch(Message):
    """A batch that a client has sent or holds back, and that the server does not list."""

    summary: Summary
    number: Count
    state: BatchState
    was_learnt: bool


class Listed(Message):
    """What the server says of one batch."""

    number: int
    state: BatchState
    tier: int
    order: int = 0
    """Its place among the batches that are in the model."""

    is_settled: bool = False
    """Whether it is in every version that is kept, so that no rollback can ask for its photos again."""

    is_restored: bool = False
    """Whether it was in the model before the server was restored."""

    is_fixed: bool = False
    """Whether it is in a total, and so can only be sent again as it was."""

    was_summed: bool = False
    has_copy: bool = False


class Share(Message):
    """A client's own part in an update."""

    purpose: Purpose
    tier: int
    """The tier whose totals it changes. A photo stays in the tier in which it was learnt."""

    retry: BatchId | None = None
    leaving: tuple[BatchId, ...] = ()
    """The learnt batches to take out."""

    total: int = 0
    """Names the total, if its batches are fixed: under privacy, with frozen encoders."""

    members: tuple[str, ...] = ()
    """Under privacy, the clients whose batches are summed together."""

    seconds: float = 0
    """How long it may spend on reading photos. What is left over waits."""


class Orders(Message):
    """All that a client needs to know of the service. Repeating them does no harm."""

    service: Annotated[str, Field(pattern=r"^[0-9a-f]{8}$")]
    tier: int = 0
    memo: Memo = Memo()
    batches: dict[BatchId, Listed] = Field(default_factory=dict)
    copies: dict[BatchId, Sealed] = Field(default_factory=dict)
    """Of the batches that the client said it lacks."""

    forgotten: Sealed = ""
    """The server's copy of the client's list of forgotten photos."""

    parents: tuple[RunId, ...] = ()
    """The runs whose state it goes on from, the first that it has."""

    kept: tuple[RunId, ...] = ()
    """Those whose state a rollback may need."""

    inherited: tuple[RunId, ...] = ()
    inherited_batches: tuple[BatchName, ...] = ()
    inherited_tier: int = 0
    """These three are of the run that the service began from, if it did."""

    first_classes: tuple[str, ...] = ()
    """What a label means in a file that has no list of classes, since it is older than any edit of them."""

    accuracy: dict[str, float] = Field(default_factory=dict)
    """The share of each class that the client's model should get right. Without it, no labels are tested."""

    min_photos: int = 1
    max_wait: float | None = 0
    """Under privacy the client keeps its counts to itself, and so applies these two. None is for ever."""

    update: RunId | None = None
    """The run that is under way, if the client is in it."""

    share: Share | None = None
    """None for a client that only scores and judges."""
