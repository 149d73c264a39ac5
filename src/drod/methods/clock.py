"""Where a run stands."""

from dataclasses import dataclass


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
