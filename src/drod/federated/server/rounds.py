"""The round loop: select each tier's weights, train, and do a task's closing work after its last round."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from drod._utils.errors import DrodError
from drod._utils.seeds import generator
from drod.federated.messages import Transport
from drod.federated.record import RoundRecord
from drod.federated.server.exchange import Exchange
from drod.federated.server.state import ServerState
from drod.federated.server.task_end import end_task, recalibrate
from drod.federated.server.training import train_round
from drod.methods.clock import Classes, Clock
from drod.methods.experiment import Experiment
from drod.methods.schemes import Assignment


@dataclass(frozen=True)
class Schedule:
    tasks: tuple[tuple[int, ...], ...]
    """Each task's classes, as outputs of the head."""
    rounds: int
    """For each task."""

    def seen(self, task: int) -> int:
        """How many classes have arrived by the end of `task`."""
        return 1 + max((max(classes) for classes in self.tasks[: task + 1]), default=-1)


class Server:
    def __init__(
        self, experiment: Experiment, schedule: Schedule, state: ServerState, transport: Transport
    ) -> None:
        self._experiment, self._schedule = experiment, schedule
        self._state, self._transport = state, transport
        self._settings, self._scheme = experiment.settings, experiment.scheme

    def rounds(self) -> Iterator[RoundRecord]:
        """Run the rounds that remain. At each yield, the state is whole and can be saved."""
        state, rule = self._state, self._experiment.rule_for(self._state.model.ladder.layouts[0])
        while state.task < len(self._schedule.tasks):
            clock = Clock(state.task, state.round, self._schedule.rounds, state.elapsed)
            exchange = Exchange(self._experiment, self._transport, clock, self._classes(clock.task))
            self._select(clock)
            if state.elapsed == 0 and self._settings.model.pretrained:
                # Pretrained statistics describe other images, and the whole network rather than a slice.
                for tier in range(len(state.model.tiers)):
                    state.model = recalibrate(state.model, tier, exchange)
            train_round(self._experiment, rule, state, exchange)
            state.elapsed, state.round = state.elapsed + 1, state.round + 1
            if exchange.record.ends_task:
                self._select(clock)  # a choice by magnitude follows the final weights
                end_task(self._experiment, state, exchange)
                state.task, state.round = state.task + 1, 0
            yield exchange.record

    def _classes(self, task: int) -> Classes:
        model = self._state.model
        current = torch.zeros(model.ladder.network.classes, dtype=torch.bool)
        current[list(self._schedule.tasks[task])] = True
        return Classes(self._schedule.seen(task - 1), self._schedule.seen(task), current.to(model.device))

    def _select(self, clock: Clock) -> None:
        model = self._state.model
        layouts, budgets = model.ladder.layouts, self._settings.fleet.budgets
        tiers = []
        for tier, layout, budget in zip(model.tiers, layouts, budgets, strict=True):
            rng = generator(self._settings.seed, "selection", clock.task, clock.round)
            selection = self._scheme.select(Assignment(layout, budget, layouts[0], model.weights, clock, rng))
            if self._scheme.trains_smaller_tiers and (selection.channels or selection.threshold):
                raise DrodError(
                    f"{self._settings.method.scheme} trains smaller tiers, so it must select prefixes."
                )
            tiers.append(replace(tier, selection=selection))
        self._state.model = replace(model, tiers=tuple(tiers))
