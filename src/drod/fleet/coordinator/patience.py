"""How long a server waits, and for how many."""

from dataclasses import dataclass

from drod._utils.errors import DrodError


@dataclass(frozen=True)
class Patience:
    deadline: float = 600.0
    """Seconds that the clients have for one request."""
    quorum: float = 0.5
    """The share of the clients without which the server does not go on."""

    def __post_init__(self) -> None:
        if not self.deadline > 0:
            raise DrodError(f"--deadline is in seconds and must be above 0, not {self.deadline:g}.")
        if not 0 < self.quorum <= 1:
            raise DrodError(f"--quorum is a share of the clients, above 0 and up to 1, not {self.quorum:g}.")
