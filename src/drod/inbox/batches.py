"""A batch is a list of changes to the model's photos. A photo is known by its key, a hash of its pixels."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

import numpy as np

from drod.exchange.orders import BatchState

Part = Literal["fit", "calibration", "held out"]
"""The first two are trained on, and are the parts of the frozen learner's sums."""

INHERITED = "inherited"
"""The id of the batch with the photos of the run that the service began from."""

_PARTS: tuple[Part, ...] = get_args(Part)
_PACKED = np.dtype([("key", "V16"), ("old", "<i4"), ("new", "<i4")])


class Place(NamedTuple):
    """How a photo counts in the model."""

    label: str
    """The name of its folder, which may be a former name of its class."""

    part: Part

    @property
    def is_trained(self) -> bool:
        return self.part != "held out"


class Change(NamedTuple):
    """A new photo has no `old` place, and one that is taken out has no `new` place. A correction has both."""

    key: bytes
    old: Place | None
    new: Place | None

    @property
    def is_trained(self) -> bool:
        return all(place.is_trained for place in (self.old, self.new) if place)


@dataclass
class Batch:
    id: str
    origin: str
    tier: int
    changes: list[Change]
    attempt: int = 0
    """How many batches of this origin came before it."""

    update: str = ""
    """The run for which it was sealed."""

    total: int = 0
    members: list[str] = field(default_factory=list)
    erases: bool = False
    doubt: str = ""
    """These four are as in `Summary`."""

    is_sent: bool = False
    """Whether it may be in a total that was opened."""

    has_noise: bool = False
    state: BatchState | Literal["sealed"] = "sealed"
    number: int = 0
    order: int = 0
    is_settled: bool = False
    is_restored: bool = False
    """These five are as the server last listed them."""

    @property
    def is_in_model(self) -> bool:
        return self.state in ("learnt", "to remove")

    @property
    def is_pending(self) -> bool:
        """Whether it can yet enter the model."""
        return self.state in ("sealed", "held", "set aside", "to retry")

    def to_bytes(self) -> bytes:
        places = {place for change in self.changes for place in (change.old, change.new) if place}
        labels = sorted({place.label for place in places})
        first = {label: index * len(_PARTS) for index, label in enumerate(labels)}
        codes: dict[Place | None, int] = {None: -1}
        codes |= {place: first[place.label] + _PARTS.index(place.part) for place in places}
        packed = np.array([(key, codes[old], codes[new]) for key, old, new in self.changes], _PACKED)
        return json.dumps(vars(self) | {"changes": labels}).encode() + b"\n" + packed.tobytes()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Batch":
        header, _, packed = content.partition(b"\n")
        fields = json.loads(header)
        places = [*(Place(label, part) for label in fields["changes"] for part in _PARTS), None]
        rows = np.frombuffer(packed, _PACKED).tolist()
        return cls(**fields | {"changes": [Change(key, places[old], places[new]) for key, old, new in rows]})


@dataclass
class Holdings:
    """The photos that some batches leave in the model."""

    places: dict[bytes, Place] = field(default_factory=dict)
    tiers: dict[bytes, int] = field(default_factory=dict)
    """The tier whose totals have each training photo that the model, or a kept version, may hold."""

    @classmethod
    def of(cls, batches: Iterable[Batch]) -> "Holdings":
        """`batches` are in the order in which they were learnt."""
        holdings = cls()
        for batch in batches:
            holdings.apply(batch)
        return holdings

    def apply(self, batch: Batch) -> None:
        for key, old, new in batch.changes:
            if not new:
                self.places.pop(key, None)
                if batch.erases:  # the earlier versions were deleted
                    self.tiers.pop(key, None)
            elif not old or key in self.places:  # or the batch that brought it has been removed
                self.places[key] = new
                if new.is_trained:
                    self.tiers[key] = batch.tier

    def fits(self, batch: Batch) -> bool:
        """Whether the batch's sums are right for these photos."""
        return all(self.places.get(change.key) == change.old for change in batch.changes if change.is_trained)

    def changes_to(self, other: "Holdings") -> list[Change]:
        keys = sorted(self.places.keys() | other.places.keys())
        changes = (Change(key, self.places.get(key), other.places.get(key)) for key in keys)
        return [change for change in changes if change.old != change.new]
