"""What a server asks about its clients' images, and what the two agree on beforehand.

The `type` tags are stored with a `Plan`, and do not follow the names of the classes.
"""

from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from drod.data.tasks import TaskPlan, Tasks
from drod.methods.clock import Clock

RunId = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
BatchName = Annotated[str, Field(pattern=r"^[0-9a-f]{16}-[0-9]{1,9}$")]
Name = Annotated[str, Field(min_length=1)]
Index = Annotated[int, Field(ge=0)]
Kind = Literal["train", "survey", "recalibrate", "answer", "close"]


class BadMessage(Exception):
    """A peer sent something unusable. The text completes the sentence "The message ..."."""


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class ClassList(Message):
    """What a client of a single run has to teach."""

    type: Literal["class list"] = "class list"
    classes: tuple[Name, ...] = ()
    """Those of which the client has training images."""
    tasks: dict[Name, Annotated[tuple[Name, ...], Field(min_length=1)]] = {}
    """The classes of each task, in order of arrival, if the client's data names tasks."""
    fingerprint: str = ""


class Plan(Message):
    """The run's classes, tasks and network, which the server makes from the clients' class lists."""

    type: Literal["plan"] = "plan"
    run: RunId
    ancestors: tuple[RunId, ...] = ()
    """The runs that this one extends, the latest first."""
    classes: tuple[str, ...]
    tasks: Tasks
    first_task: int = 0
    """The tasks before this one are the ancestors'."""
    task_names: tuple[str, ...] = ()
    """From `first_task` on, if the clients' data names tasks."""
    budgets: tuple[float, ...]
    ladder: dict[str, JsonValue]
    """The network and each tier's shape, or else the frozen encoders, as JSON."""

    def new_tasks(self) -> TaskPlan:
        return TaskPlan(self.classes, self.tasks[self.first_task :], self.task_names)


class _Question(Message):
    private_arrays: ClassVar[tuple[str, ...]] = ()
    """The arrays of a reply that no secure total has."""

    @property
    def has_reply(self) -> bool:
        return True


class RoundRequest(_Question):
    """Asks a client that trains for one piece of a round's work, on the attached tensors."""

    type: Literal["round"] = "round"
    kind: Kind
    clock: Clock
    step: int
    """How many requests came before this one in its round."""
    old_classes: int
    seen_classes: int
    current_classes: tuple[Index, ...]
    tier: int
    threshold: float

    @property
    def has_reply(self) -> bool:
        return self.kind != "close"


class _BatchRequest(_Question):
    task: Index
    batch: BatchName
    """The name that these images go by from now on, if the reply is accepted."""
    accepted: tuple[BatchName, ...]


class SumsRequest(_BatchRequest):
    """Asks for the sums of the client's images up to `task` that are in none of its `accepted` batches."""

    type: Literal["sums"] = "sums"
    counts_only: bool = False
    """Asks first for the images in each row, so that no secure total has a row of too few."""

    withheld: tuple[Index, ...] = ()
    """The classes whose images must wait."""

    unsplit: tuple[Index, ...] = ()
    """Those of which no image is held out for calibration."""


class NoisySumsRequest(_BatchRequest):
    """Asks for class sums of the same images with noise, for the classes of the tasks from `since` on."""

    type: Literal["noisy sums"] = "noisy sums"
    since: Index


class CalibrationRequest(_Question):
    """Asks how the attached heads and rules answer the calibration images of the `accepted` batches."""

    type: Literal["calibration"] = "calibration"
    accepted: tuple[BatchName, ...]


class ClassSumsRequest(_Question):
    """Asks for the sum of each class's features, under the attached model of each of `tiers`."""

    type: Literal["class sums"] = "class sums"
    tiers: tuple[Index, ...]


class EvidenceRequest(_Question):
    """Asks how the attached model and rule of each of `tiers` answer the held-out images."""

    type: Literal["evidence"] = "evidence"
    tiers: tuple[Index, ...]


class ScoreRequest(_Question):
    """Asks for `Counts` of the attached model on the held-out images of the first `tasks` tasks."""

    private_arrays = ("confusions",)  # their number differs between clients

    type: Literal["score"] = "score"
    tier: int
    tasks: int


class GateRequest(_Question):
    """Asks for `paired_counts` of the models under `before/` and `after/`, on the earlier held-out images."""

    type: Literal["gate"] = "gate"
    tier: int
    old_classes: int
    classes: int


HeldOutQuestion = EvidenceRequest | ScoreRequest | GateRequest
"""Those that every learner's client answers alike."""

Question = (
    RoundRequest | ClassSumsRequest | SumsRequest | NoisySumsRequest | CalibrationRequest | HeldOutQuestion
)
"""Each request whose reply depends on images."""
