"""What carries questions to clients and brings back their replies, in the clear or in secure totals."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from drod._utils.errors import listing
from drod.exchange.messages import Question
from drod.exchange.payload import Payload
from drod.privacy.fixed_point import Arrays, Form
from drod.privacy.protocol import Quota


class Instruction(NamedTuple):
    """What one client is sent."""

    question: Question
    payload: Payload
    reply_bytes: int = 0
    """The size of the reply's arrays, if that does not follow from the size of `payload`."""


class Response(NamedTuple):
    """What one client sends back in the clear."""

    payload: Payload
    examples: int = 0
    loss: float = 0.0


Check = Callable[[str, Response], str | None]
"""Takes a client's name and its response, and returns what is wrong with the response, if anything."""

Contribution = Callable[[Sequence[str]], tuple[Arrays, list[Quota]]]
"""A client's part of a secure total. It takes the clients that are still in the sum, since a share of noise
depends on them, and returns the arrays to add and the clients that must stay for the noise to be enough."""


def without_noise(arrays: Callable[[], Arrays]) -> Contribution:
    return lambda clients: (arrays(), [])


def counts_contribution(question: Question, counts: Arrays) -> Contribution | None:
    """A client's `counts` as its part of a secure total, or None if it has counted nothing."""
    summed = {name: array for name, array in counts.items() if name not in question.private_arrays}
    return without_noise(lambda: summed) if any(array.any() for array in summed.values()) else None


class SecureSum(NamedTuple):
    """One secure total that is asked for."""

    tier: int | None
    """That of its clients, or None if they are of all tiers."""
    instructions: Mapping[str, Instruction]
    form: Form
    quotas: Callable[[Sequence[str]], list[Quota]]
    sent_once: bool
    """Whether the server must wait to open it, since the clients will not send those photos again."""
    classes: tuple[str, ...]
    """The names of its arrays' rows, if it can outlast the run that asks for it."""

    tag: str = ""
    needs_all: bool = False
    """These two are as in `Query`."""


@dataclass(frozen=True)
class SecureTotal:
    offered: int
    """How many clients had something to add."""
    contributors: list[str] = field(default_factory=list)
    """Empty if too few stayed. Their replies then stay hidden for good, and can go into another total."""
    missed: list[str] = field(default_factory=list)
    """Those that were away, late or rejected."""
    classes: tuple[str, ...] = ()
    """As in the `SecureSum` that it was first asked for with."""
    arrays: Arrays = field(default_factory=dict)
    """Empty if it was not opened."""

    @property
    def is_lost(self) -> bool:
        """Whether replies went into it, and it can never be opened."""
        return bool(self.contributors) and not self.arrays

    def describe_loss(self) -> str:
        return (
            f"A total of {listing(self.contributors)} could not be opened. Its photos are not in the model, "
            "and are not sent again."
        )


class Transport(Protocol):
    @property
    def run(self) -> str:
        """The id under which the clients keep what they have of this run."""

    def present(self) -> Collection[str]:
        """The clients that are connected now."""

    def awaited(self, task: int) -> Collection[str]:
        """Those without which `task` does not end, since no later task could bring their images."""

    def each(
        self, label: str, instructions: Mapping[str, Instruction], check: Check, in_order: bool
    ) -> Iterator[tuple[tuple[str, ...], Response]]:
        """Yield the responses that came in time and passed `check`, each with the name of its client.

        Several names mean that the response is the exact sum of those clients' own, which are of one tier.
        `in_order` asks for the order of `instructions`. `label` names the work in warnings.
        """

    def secure_totals(self, label: str, elapsed: int, sums: Sequence[SecureSum]) -> Iterator[SecureTotal]:
        """Yield the total of each of `sums`, which belong to the round after `elapsed` others."""
