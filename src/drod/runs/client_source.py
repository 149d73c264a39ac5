"""All that differs between the simulator, `drod fleet local` and a real fleet."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from drod.data import Scenario
from drod.federated.evaluation import Score
from drod.federated.messages import Transport
from drod.federated.server import RoundRecord
from drod.methods.experiment import Experiment
from drod.nn.engine import Runtime, Workers
from drod.runs.checkpoint import RunState
from drod.settings import Settings


class Run(NamedTuple):
    """A run whose remaining rounds are about to start."""

    experiment: Experiment
    scenario: Scenario
    state: RunState
    runtime: Runtime
    workers: Workers


class Clients(NamedTuple):
    transport: Transport
    score: Callable[[RoundRecord], list[Score]] | None = None
    """Scores each tier on the tasks learned so far. None if the server has the held-out images."""


class ClientSource(Protocol):
    """The driver calls these methods in order, each at most once."""

    holds_all_replies: bool
    """Whether a round's replies are all in memory at once."""

    def class_count(self, settings: Settings) -> int | None:
        """The number of classes, or None if the clients must be asked first."""

    def scenario(self, experiment: Experiment, parent: RunState | None) -> Scenario:
        """The classes and tasks, with this machine's images. `parent` is the run being extended."""

    def connect(self, run: Run) -> AbstractContextManager[Clients]:
        """Reach the clients for the rounds. When the context ends, the last checkpoint is on disk."""
