"""What the driver needs of a way to learn: trained slices of one network, or a head on frozen encoders."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from drod._utils.display import Display
from drod.data import Scenario
from drod.federated.record import RoundRecord
from drod.results.schema import TierPlan
from drod.results.scoring import Score
from drod.runs.client_source import ClientSource
from drod.runs.history import History
from drod.settings import Settings


class State(Protocol):
    """What the driver reads of a checkpoint. The rest is the learner's own."""

    settings: Settings
    history: History

    @property
    def task(self) -> int:
        """How many tasks are finished, with those of the runs that this one extends."""

    @property
    def elapsed(self) -> int:
        """How many rounds are, likewise."""

    def pool_tasks(self) -> None:
        """Count a finished run's tasks as one, so that a long chain of extensions does not grow."""


class Training(NamedTuple):
    rounds: Iterator[RoundRecord]
    """Runs one round for each item, and updates the run's state in place."""
    rounds_left: int
    score: Callable[[RoundRecord], list[Score]]
    """Scores each tier after a task's last round."""
    score_parent: Callable[[RoundRecord], list[Score]]
    """Scores the run that this one extends on the same images. It never answers with a new class."""
    save: Callable[[], None]
    """Called after each round, to write the checkpoint."""


S = TypeVar("S", bound=State)


class Learner(Protocol[S]):
    """The driver makes one for a run, and calls its methods in this order."""

    @staticmethod
    def resolve(settings: Settings) -> tuple[Settings, dict[str, str]]:
        """Check the names in `settings`. Returns them as a run stores them, and each plugin's digest."""

    @staticmethod
    def check_setup(settings: Settings, out: Path, display: Display) -> None:
        """Raise now what would stop a run as it starts, in this process or another. No data is read."""

    @staticmethod
    def read_checkpoint(folder: Path) -> S | None: ...

    def __init__(
        self, settings: Settings, out: Path, source: ClientSource, parent: S | None, display: Display
    ) -> None:
        """Fails early: before any image is decoded, and before `out` is tied to these settings."""

    @property
    def settings(self) -> Settings:
        """As the run stores them. They are final after `lay_out`."""

    @property
    def plugin_digests(self) -> dict[str, str]: ...

    def lay_out(self, scenario: Scenario) -> Scenario:
        """The scenario as it will be learnt. One that does not fit in memory is refused."""

    def start(self, scenario: Scenario, checkpoint: S | None) -> S:
        """The state for the next round: `checkpoint`, or else a first one."""

    def describe_tiers(self, state: S) -> tuple[tuple[TierPlan, ...], list[str]]:
        """Each tier's shape and cost, and any warnings about them."""

    def training(self, scenario: Scenario, state: S) -> AbstractContextManager[Training]:
        """Connect to the clients, for the rounds that remain."""

    def write_model(self, state: S) -> None: ...

    def describe_hardware(self) -> dict[str, str]: ...


def learner_for(settings: Settings) -> type[Learner[Any]]:
    """Imported late, because each needs libraries that the other does without."""
    if settings.learner == "frozen":
        from drod.runs.frozen_learner import FrozenLearner

        return FrozenLearner
    from drod.runs.slice_learner import SliceLearner

    return SliceLearner
