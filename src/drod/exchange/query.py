"""A question to several clients, with the rules for reading, checking and adding up their replies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from drod.exchange.payload import to_arrays
from drod.exchange.transport import Instruction, Response, SecureTotal
from drod.privacy.fixed_point import Arrays, Form, form_of
from drod.privacy.protocol import Quota

Reply = TypeVar("Reply")


class Query(ABC, Generic[Reply]):
    """In each method, `tier` is that of the clients that reply."""

    label: str
    """Names the work in warnings and errors."""
    instructions: Mapping[str, Instruction]
    """By client, in the order of the roster."""
    in_order: ClassVar[bool] = False
    """Whether replies must be taken in that order, because adding them rounds."""
    sent_once: ClassVar[bool] = False
    """Whether a client never sends the same photos again, so that a secure total of them must be kept."""
    across_tiers: ClassVar[bool] = False
    """Whether all tiers' replies go into one secure total."""
    tag: str = ""
    """Names its secure totals, which are otherwise numbered within their round."""

    needs_all: bool = False
    """Whether a secure total stays shut if any client is missing."""

    is_essential: bool = True
    """Whether a faulty secure total ends the run. It is stored, so a restart would meet it again."""

    @abstractmethod
    def read(self, tier: int, response: Response) -> Reply:
        """One client's reply, unchecked."""

    @abstractmethod
    def read_total(self, tier: int, total: SecureTotal) -> Reply:
        """An opened total, as the reply of one client that had all its contributors' images."""

    @abstractmethod
    def fault(self, tier: int, reply: Reply) -> str | None:
        """Why a reply cannot be used, as the end of the sentence "The reply ...", or None."""

    @abstractmethod
    def form(self, tier: int) -> Form:
        """The arrays that each client adds to a secure total."""

    def quotas(self, clients: Sequence[str]) -> list[Quota]:
        """Which of the `clients` of a secure total must stay for its noise to be enough."""
        return []

    def row_names(self) -> tuple[str, ...]:
        """The classes that the rows of a total stand for, if the total is kept for later runs."""
        return ()

    def on_unopened(self, tier: int | None, total: SecureTotal) -> None:
        """Called in place of `read_total` if some clients had a reply, and their total stays hidden."""
        return


@dataclass
class CountsQuery(Query[Arrays]):
    """For replies that are counts of the same shapes on every client."""

    label: str
    instructions: Mapping[str, Instruction]
    zeros: Arrays
    """The reply of a client without images."""
    counts_fault: Callable[[Arrays], str | None]
    is_essential: bool = False

    def read(self, tier: int, response: Response) -> Arrays:
        return to_arrays(response.payload)

    def read_total(self, tier: int, total: SecureTotal) -> Arrays:
        return self.zeros | total.arrays

    def fault(self, tier: int, reply: Arrays) -> str | None:
        return self.counts_fault(reply)

    def form(self, tier: int) -> Form:
        private = next(iter(self.instructions.values())).question.private_arrays
        return form_of({name: array for name, array in self.zeros.items() if name not in private})
