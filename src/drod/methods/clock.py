"""How far a run has come, in rounds and in classes. Importing this needs no PyTorch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Clock:
    task: int
    round: int
    """Counted from 0 within the task."""
    rounds: int
    """Rounds in this task."""
    elapsed: int
    """Rounds since the run began, over all tasks."""

    def __str__(self) -> str:
        return f"task {self.task + 1}, round {self.round + 1}"


@dataclass(frozen=True)
class Classes:
    """The head lists classes in order of arrival, so the old ones and the seen ones are prefixes of it."""

    old: int
    """How many classes came in earlier tasks."""
    seen: int
    """How many have come, this task included."""
    current: "Tensor"
    """Whether each class is in this task, [classes]. In users' data, an old class can be."""
