"""The seam between a way to learn and the code that runs it.

A `Learner` is a package, `trained` or `frozen`. Its `Server` runs the rounds of one run, and its `Client`
answers them on a machine of a real fleet. A `ClientSource` says where the clients are.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from pydantic import JsonValue

from drod._utils.display import Display
from drod.answers.evidence import Labelled
from drod.answers.output import Outputs
from drod.answers.review import LoadedTier
from drod.answers.rule import Rule
from drod.data import Scenario
from drod.data.aliases import Aliases
from drod.data.dataset import Images, Integers
from drod.exchange.in_process import LocalClients
from drod.exchange.messages import Plan, Question
from drod.exchange.payload import Payload
from drod.exchange.rounds import Exchange, RoundRecord
from drod.exchange.transport import Contribution, Response, Transport
from drod.privacy.fixed_point import Arrays
from drod.results.schema import TierPlan
from drod.results.scoring import Logits, Score
from drod.runs.client_data import ClientData
from drod.runs.history import History
from drod.runs.model import Model
from drod.settings import Config, Settings


class State(Protocol):
    """What others read of a learner's checkpoint."""

    settings: Settings
    history: History

    @property
    def task(self) -> int:
        """How many tasks are finished, with those of the runs that this one extends."""

    @property
    def elapsed(self) -> int:
        """How many rounds are finished, likewise."""

    def pool_tasks(self) -> None:
        """Count a finished run's tasks as one, so that a long chain of extensions does not grow."""


class Forgetting(NamedTuple):
    """What came of taking photos out of a run."""

    found: int
    """How many of them the learner's state had."""

    limits: tuple[str, ...]
    """A sentence for each trace that stays."""


class Server(Protocol):
    """A learner's side of one run. The driver uses the members in this order."""

    @property
    def settings(self) -> Settings:
        """As the run stores them. They are final after `lay_out`."""

    @property
    def plugin_digests(self) -> dict[str, str]: ...

    @property
    def parent(self) -> State | None:
        """The final state of the run that this one extends."""

    def edit_classes(self, aliases: Aliases) -> None:
        """Rename, merge and retire classes of `parent`, whose tasks are pooled."""

    def forget(self, photos: Images) -> Forgetting:
        """Take `photos` [N, S, S, 3] out of `parent`, which is a simulated run."""

    def lay_out(self, scenario: Scenario) -> Scenario:
        """The scenario as it will be learnt. One that does not fit in memory is refused."""

    def read_checkpoint(self) -> State | None:
        """The state in the run's folder, from which `start` then goes on."""

    def start(self) -> None:
        """Set `state` for the next round."""

    @property
    def state(self) -> State: ...

    @property
    def scenario(self) -> Scenario:
        """That of `lay_out`, less any images that the clients must not bring again."""

    def describe_tiers(self) -> tuple[tuple[TierPlan, ...], list[str]]:
        """Each tier's shape and cost, and any warnings about them."""

    def working(self) -> AbstractContextManager[object]:
        """Holds the threads that the rounds and the scoring need."""

    def simulated_clients(self) -> LocalClients:
        """Clients in this process, each with its share of the scenario."""

    def network(self) -> dict[str, JsonValue]:
        """What real clients need to know of the tiers, for `Plan.ladder`."""

    def checkpoints(self) -> AbstractContextManager[Callable[[], None]]:
        """Gives what is called after each round. When the context ends, the last checkpoint is on disk."""

    def rounds_left(self) -> int: ...

    def rounds(self, exchange: Exchange) -> Iterator[RoundRecord]:
        """Run one round for each item. At each yield, `state` is whole and can be saved."""

    def propose_rules(self, exchange: Exchange) -> list[Rule]:
        """After the last round: each tier's class means, and any calibration that training images give."""

    def outputs(self, tier: int, images: Images) -> Outputs:
        """What `tier` makes of some `images` [N, S, S, 3]."""

    def keep_rules(self, arrays: Arrays) -> None:
        """Put in `state` what `History.rules` takes."""

    def score(self, of_parent: bool) -> list[Score]:
        """Score each tier on the server's held-out images of the tasks so far.

        With `of_parent`, the model is that of the run being extended, and never answers with a new class.
        """

    def model_payload(self, tier: int, of_parent: bool) -> Payload:
        """One tier of the same model, as `Client.logits` takes it."""

    def score_warnings(self, scores: Sequence[Score]) -> list[str]:
        """What the user should know of the latest model's `scores`."""

    def write_model(self) -> None: ...

    def describe_hardware(self) -> dict[str, str]: ...

    def hand_over(self, folders: Mapping[str, Path], run: str, is_resumed: bool) -> None:
        """Before a local fleet starts: put in its clients' `folders` what simulated clients would hold."""

    def take_back(self, folders: Mapping[str, Path], run: str) -> None:
        """After a local fleet ends: save what its clients hold in the checkpoint, as a simulation does."""


class Update(NamedTuple):
    """A run that changes a model in place of teaching it a dataset: a service's update, or a revision.

    Its clients see to it that their photos hide each other.
    """

    has_changes: bool = True
    """Whether any client has something to send."""

    rebuilt_tier: int | None = None
    """The tier whose totals the clients' sums replace, if they are not simply added."""


class ClientSource(Protocol):
    """All that differs between the simulator, `drod fleet local` and a real fleet."""

    @property
    def holds_all_replies(self) -> bool:
        """Whether a round's replies are all in memory at once."""

    @property
    def update(self) -> Update | None: ...

    @property
    def clients_score(self) -> bool:
        """Whether the held-out images are with the clients. It is known after `scenario`."""

    def class_count(self, settings: Settings) -> int | None:
        """The number of classes, or None if the clients must be asked first."""

    def scenario(self, server: Server) -> Scenario:
        """The classes and tasks, with this machine's images."""

    def connect(self, server: Server) -> AbstractContextManager[Transport]:
        """Reach the clients for the rounds. When the context ends, the last checkpoint is on disk."""


class HeldOutLabels(NamedTuple):
    labels: Integers
    """[N]"""
    by_task: Sequence[Integers]
    """Each task's rows."""


class Client(Protocol):
    """A learner's side of one real client."""

    @property
    def settings(self) -> Settings:
        """The client's own. They alone decide which code is loaded."""

    @property
    def plugin_digests(self) -> dict[str, str]: ...

    def join(self, name: str, settings: Settings, plan: Plan, data: ClientData) -> None:
        """Get ready for a run, with the `settings` that were agreed. Called again on each new connection."""

    def missing_file(self) -> str | None:
        """The name of a file that the client needs from the server before it can work."""

    def store_file(self, content: bytes) -> None: ...

    def respond(self, question: Question, arrays: Arrays) -> Response:
        """Answer one of the learner's own questions in the clear."""

    def contribution(self, question: Question, arrays: Arrays) -> Contribution | None:
        """As `respond`, for a secure total. None if the client has no images for it."""

    def held_out(self) -> HeldOutLabels: ...

    def logits(self, tier: int, classes: int, model: Arrays) -> Logits:
        """Those of the held-out images, by a `model` of `tier` that has so many `classes`."""

    def outputs(self, tier: int, classes: int, model: Arrays) -> Iterable[Labelled]:
        """What the same `model` makes of all the held-out images."""

    def save_final_model(self, model: Arrays) -> None:
        """Make the client's folder a finished run with one tier. `model` is from `Model.tier_arrays`."""

    def installed(self) -> LoadedTier:
        """The model in the client's folder."""

    def sent_keys(self, batches: Sequence[str]) -> dict[int, bool]:
        """The photos in those `batches` of single runs, and whether each was put in the part `fit`."""

    def spent_keys(self) -> set[int]:
        """The photos that have had their noise, in any run."""


class Learner(Protocol):
    """A package with these names."""

    KEEPS_SUMS: bool
    """Whether the model is solved from sums over batches of photos. Each batch is then sent once, and can be
    taken out again exactly."""

    def choose_settings(
        self, config: Config | None, overrides: Mapping[str, object], display: Display, has_data: bool
    ) -> dict[str, object]:
        """Values to suit the data, by dotted key. The caller lets the user's own win over them.

        Without `has_data` the images are elsewhere, or must decide nothing, and are not looked at.
        """

    def resolve(self, settings: Settings) -> tuple[Settings, dict[str, str]]:
        """Check the names in `settings`. Returns them as a run stores them, and each plugin's digest."""

    def check_setup(self, settings: Settings, out: Path, display: Display) -> None:
        """Raise now what would stop a run as it starts, in this process or another. No data is read."""

    def plan_tiers(
        self, settings: Settings, classes: int, display: Display, latency: bool
    ) -> tuple[TierPlan, ...]:
        """Each tier's shape and cost, and with `latency` its time on this machine. Nothing is trained."""

    def simulation_bytes(self, settings: Settings, cores: int) -> int:
        """An estimate of a simulated run's memory, from the settings alone."""

    def open_server(self, settings: Settings, out: Path, source: ClientSource, display: Display) -> Server:
        """Fails early: before any image is decoded, and before `out` is tied to these settings."""

    def open_client(
        self, folder: Path, settings: Settings, display: Display
    ) -> AbstractContextManager[Client]: ...

    def open_model(self, path: Path) -> Model: ...

    def classes_without_photos(self, run: Path) -> list[str]:
        """Those of a finished run that are never the answer."""

    def forget_on_client(self, folder: Path, keys: list[bytes], photos: Images) -> None:
        """Delete what the learner keeps of some photos on a client. `photos` has those that are at hand."""
