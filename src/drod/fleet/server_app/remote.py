"""What the fleet needs of a learner on the server's side, and the exchanges that both learners share."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from drod._utils.display import Display
from drod.federated.record import RoundRecord
from drod.fleet.server_app.dispatcher import Check, Dispatcher, Instruction, Response
from drod.fleet.wire import Arrays, FinalModel, ScoreRequest
from drod.results.scoring import BINS, MOST_CONFUSIONS, Counts, Score
from drod.runs.client_source import Run
from drod.settings import Settings

ModelOfTier = Callable[[int], Arrays]

_LARGEST_COUNT = 10**9


class RemoteLearner(Protocol):
    """One run of one learner, with clients in other processes."""

    @staticmethod
    def stored_model(out: Path) -> ModelOfTier:
        """As `final_model`, of the finished run in `out`."""

    def __init__(self, run: Any, display: Display) -> None:
        """`run` is the learner's own `Run`."""

    def network(self) -> dict[str, Any]:
        """For `Plan.ladder`."""

    def clients(self, dispatcher: Dispatcher, run_id: str, clients_score: bool) -> Any:
        """What the learner's `Run.simulated_clients` would give, but for the clients of `dispatcher`."""

    def final_model(self) -> ModelOfTier:
        """What each tier's clients are sent at the end."""

    def hand_over(self, folders: Mapping[str, Path], run_id: str, is_resumed: bool) -> None:
        """Before a local fleet starts: put in its clients' `folders` what simulated clients would have."""

    def take_back(self, folders: Mapping[str, Path], run_id: str, out: Path) -> None:
        """After it ends: save the clients' state in the checkpoint, as a simulated run has it."""


def remote_learner(settings: Settings) -> type[RemoteLearner]:
    if settings.learner == "frozen":
        from drod.fleet.server_app.frozen_transport import RemoteFrozen

        return RemoteFrozen
    from drod.fleet.server_app.transport import RemoteSlices

    return RemoteSlices


class RemoteClients:
    """A run's clients behind a dispatcher."""

    def __init__(self, dispatcher: Dispatcher, run: Run[Any], display: Display) -> None:
        self._dispatcher, self._state, self._display = dispatcher, run.state, display
        self.tiers = run.settings.fleet.members()

    def exchange(self, label: str, instructions: dict[str, Instruction], check: Check) -> dict[str, Response]:
        """Leaves out the clients which were away, late or rejected."""
        responses = self._dispatcher.exchange(label, instructions, check)
        missing = (name for name in instructions if name not in responses)
        warnings = (f"Client {name} missed some rounds: it was away, late or rejected." for name in missing)
        self._state.history.warn_once(warnings, self._display)
        return responses

    def score(self, model: ModelOfTier, record: RoundRecord) -> list[Score]:
        """Score each tier on the held-out images of the clients that can run it."""
        history, tasks, scores = self._state.history, self._state.task, []
        seen = 1 + max(max(classes) for classes in history.tasks[:tasks])
        for tier in range(len(history.tiers)):
            instruction = Instruction(ScoreRequest(tier=tier, tasks=tasks), model(tier))
            responses = self.exchange(
                f"scoring task {tasks}",
                {name: instruction for name, own in self.tiers.items() if own <= tier},
                lambda _, response: _counts_fault(response.arrays, tasks, seen),
            )
            total = Counts.zeros(tasks, seen)
            for name in filter(responses.__contains__, self.tiers):
                arrays = responses[name].arrays
                total = total.plus(Counts(**arrays), name)  # type: ignore[arg-type]
                record.received[self.tiers[name]] += byte_count(instruction.arrays)
                record.sent[self.tiers[name]] += byte_count(arrays)
            if not total.by_class.any():
                warning = (
                    f"Some scores of tier {tier} are missing: no client that can run it had images for them."
                )
                history.warn_once([warning], self._display)
            scores.append(total.score())
        return scores


def send_final_models(
    dispatcher: Dispatcher, model: ModelOfTier, tiers: Mapping[str, int], await_absent: bool
) -> set[str]:
    """Send each client in `tiers` its tier, and return those that confirm it.

    The last checkpoint must be on disk, because a client exits once it has its model.
    """
    final = cache(lambda tier: Instruction(FinalModel(), model(tier)))
    return dispatcher.deliver({name: final(tier) for name, tier in tiers.items()}, await_absent)


def byte_count(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


def has_shapes(arrays: Arrays, shapes: Mapping[str, tuple[Sequence[int], str]]) -> bool:
    """Whether `arrays` are exactly those that `shapes` gives a shape and a type."""
    return {name: (array.shape, array.dtype.name) for name, array in arrays.items()} == shapes


def _counts_fault(arrays: Arrays, tasks: int, classes: int) -> str | None:
    kinds = min(MOST_CONFUSIONS, np.size(arrays.get("confusions", ())) // 3)
    shapes = {"by_task": ((tasks, 3), "int64"), "by_class": ((classes, 2), "int64")}
    # Only frozen encoders send probabilities, and the first release's clients send no confusions.
    optional = {"confusions": ((kinds, 3), "int64"), "by_probability": ((BINS, 3), "float64")}
    if not has_shapes(arrays, shapes | {name: optional[name] for name in optional if name in arrays}):
        return "has counts of the wrong shape"
    for name, part in arrays.items():
        most = np.array([classes - 1, classes - 1, _LARGEST_COUNT]) if name == "confusions" else part[:, :1]
        if not ((part >= 0) & (part <= most) & (part <= _LARGEST_COUNT)).all():
            return "has impossible counts"
    return None
