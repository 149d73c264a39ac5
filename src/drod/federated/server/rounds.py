"""The one round loop."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from drod._utils.errors import DrodError
from drod._utils.seeds import generator
from drod.federated.messages import Reply, Request, Transport
from drod.federated.server.checks import checked_weights
from drod.federated.server.exchange import Fleet
from drod.federated.server.record import RoundRecord
from drod.federated.server.state import ServerState
from drod.federated.server.task_end import end_task, recalibrate
from drod.methods.clock import Clock
from drod.methods.continual import Classes
from drod.methods.experiment import Experiment
from drod.methods.schemes import Assignment
from drod.nn.backbones import CLASSES
from drod.nn.slicing import Merge, Update
from drod.nn.tensors import Tensors, prefixed, under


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
        self._experiment, self._schedule, self._state, self._transport = (
            experiment,
            schedule,
            state,
            transport,
        )
        self._settings, self._scheme = experiment.settings, experiment.scheme

    def rounds(self) -> Iterator[RoundRecord]:
        """Run the rounds that remain. At each yield, the state is whole and can be saved."""
        state = self._state
        while state.task < len(self._schedule.tasks):
            clock = Clock(state.task, state.round, self._schedule.rounds, state.elapsed)
            fleet = Fleet(self._experiment, self._transport, clock, self._classes(clock.task))
            self._select(clock)
            if state.elapsed == 0 and self._settings.model.pretrained:
                # Pretrained statistics describe other images, and the whole network rather than a slice.
                for tier in range(len(state.model.tiers)):
                    state.model = recalibrate(state.model, tier, fleet)
            self._train(fleet)
            state.elapsed, state.round = state.elapsed + 1, state.round + 1
            if fleet.record.ends_task:
                self._select(clock)  # a choice by magnitude follows the final weights
                end_task(self._experiment, state, fleet)
                state.task, state.round = state.task + 1, 0
            yield fleet.record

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

    def _train(self, fleet: Fleet) -> None:
        model, record = self._state.model, fleet.record
        statistics = [Merge(tier.statistics) for tier in model.tiers]
        trained_tiers = set()

        def updates() -> Iterator[Update]:
            for request, reply in fleet.exchange("train", fleet.participants(), model, self._parcel):
                weight = reply.examples if self._scheme.weighs_by_examples else 1
                for index in self._tiers_run_by(request.tier):
                    statistics[index].add(Update(under(f"statistics/{index}", reply.tensors), weight))
                trained_tiers.add(request.tier)
                record.clients += 1
                record.examples += reply.examples
                record.loss_sum += reply.examples * reply.loss
                yield self._as_update(request, reply, weight)

        weights = self._experiment.server_rule.aggregate(
            model.weights, updates(), fleet.clock, self._state.memory
        )
        self._state.model = replace(
            model,
            weights=checked_weights(weights, model.weights, self._settings.method.server, fleet.clock),
            tiers=tuple(
                replace(tier, statistics=merged.result())
                for tier, merged in zip(model.tiers, statistics, strict=True)
            ),
        )
        if not trained_tiers:
            record.warnings.append("In some rounds no client that took part had data, so nothing changed.")
        elif 0 not in trained_tiers:
            record.warnings.append(
                "In some rounds no client of tier 0 trained, so the weights that only it holds stood still."
            )

    def _tiers_run_by(self, tier: int) -> range:
        return range(tier, len(self._state.model.tiers) if self._scheme.trains_smaller_tiers else tier + 1)

    def _parcel(self, tier: int) -> Tensors:
        """All that a client of `tier` gets for training, which is never more than its own slice."""
        state = self._state
        selection = state.model.tiers[tier].selection
        tensors = prefixed("weights", selection.extract(state.model.weights))
        for index in self._tiers_run_by(tier):
            tensors |= prefixed(f"statistics/{index}", state.model.tiers[index].statistics)
        for name, companion in state.companions.items():
            tensors |= prefixed(f"companions/{name}", selection.take(companion))
        if state.previous:
            tensors |= prefixed("teacher", state.previous.tier_model(tier).to_tensors())
        return tensors

    def _as_update(self, request: Request, reply: Reply, weight: int) -> Update:
        selection = self._state.model.tiers[request.tier].selection
        masks = selection.masks(under("weights", request.tensors))
        if (owned := reply.tensors.get("owned")) is not None:
            for name, groups in selection.layout.axes.items():
                if groups[0] == CLASSES:
                    masks[name] = masks.get(name, True) & (owned[:, None] if len(groups) == 2 else owned)
        return Update(under("weights", reply.tensors), weight, selection, masks)
