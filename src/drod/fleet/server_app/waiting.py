"""How long the server waits for its clients, and without which of them it goes on."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from drod._utils.errors import DrodError


class PutOff(Exception):
    """A run that may be put off cannot go on, through no fault of its photos. The text says why."""


@dataclass(frozen=True)
class WaitPolicy:
    deadline: float = 600.0
    """Seconds that the clients have for one request."""
    quorum: float = 0.5
    """The share of the clients without which the server does not go on."""
    may_put_off: bool = False
    """Whether the run can be made again later, as a service's update can. It then never waits for a quorum,
    and the deadline starts anew while a request or a reply makes progress, however slowly."""
    required: frozenset[str] = frozenset()
    """The clients without whose replies it is put off. They are waited for even while they are away."""

    needs_last_task: bool = True
    """Whether a single run waits past the deadline for a client whose images it would otherwise never get."""

    def __post_init__(self) -> None:
        if not self.deadline > 0:
            raise DrodError(f"--deadline is in seconds and must be above 0, not {self.deadline:g}.")
        if not 0 < self.quorum <= 1:
            raise DrodError(f"--quorum is a share of the clients, above 0 and up to 1, not {self.quorum:g}.")

    def for_update(self, required: Collection[str]) -> "WaitPolicy":
        """An update's quorum counts when it starts. Waiting for it later could hold up the whole service."""
        return replace(self, may_put_off=True, required=frozenset(required))

    def needed(self, clients: int) -> int:
        """How many of so many `clients` make the quorum."""
        # Rounded first, because 0.7 × 10 is a little over 7.
        return 0 if self.may_put_off else max(1, math.ceil(round(self.quorum * clients, 9)))
