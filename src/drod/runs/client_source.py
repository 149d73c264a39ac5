"""All that differs between the simulator, `drod fleet local` and a real fleet."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol, TypeVar

from drod.data import Scenario
from drod.settings import Settings

if TYPE_CHECKING:
    from drod.runs.learner import State

Clients = TypeVar("Clients", covariant=True)
"""How a learner's server reaches its clients. Each learner has its own type."""


class Run(Protocol[Clients]):
    """A run whose remaining rounds are about to start."""

    @property
    def settings(self) -> Settings: ...

    @property
    def scenario(self) -> Scenario: ...

    @property
    def state(self) -> "State": ...

    def simulated_clients(self) -> Clients:
        """Clients in this process, with their shares of `scenario`."""


class ClientSource(Protocol):
    """The driver calls these methods in order, each at most once."""

    holds_all_replies: bool
    """Whether a round's replies are all in memory at once."""

    def class_count(self, settings: Settings) -> int | None:
        """The number of classes, or None if the clients must be asked first."""

    def scenario(
        self, settings: Settings, plugin_digests: Mapping[str, str], parent: "State | None"
    ) -> Scenario:
        """The classes and tasks, with this machine's images. `parent` is the run being extended."""

    def connect(self, run: Run[Clients]) -> AbstractContextManager[Clients]:
        """Reach the clients for the rounds. When the context ends, the last checkpoint is on disk."""
