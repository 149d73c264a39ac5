"""The round loop: select each tier's weights, train, and do a task's closing work after its last round."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from drod._utils.errors import DrodError
from drod._utils.seeds import generator
from drod.exchange.rounds import Exchange, RoundRecord
from drod.methods.clock import Classes, Clock
from drod.methods.experiment import Experiment
from drod.methods.schemes import Assignment
from drod.nn.model import GlobalModel
from drod.trained.messages import classes_of
from drod.trained.rounds.pretrained_start import fit_to_clients
from drod.trained.rounds.round import Round
from drod.trained.rounds.state import ServerState
from drod.trained.rounds.task_end import end_task
from drod.trained.rounds.training import train_round


@dataclass(frozen=True)
class Schedule:
    tasks: tuple[tuple[int, ...], ...]
    """Each task's classes, as outputs of the head."""
    rounds: int
    """For each task."""

    def seen(self, task: int) -> int:
        """How many classes have arrived by the end of `task`."""
        return 1 + max((max(classes) for classes in self.tasks[: task + 1]), default=-1)

    def classes(self, task: int, model: GlobalModel) -> Classes:
        outputs = model.ladder.network.classes
        return classes_of(self.seen(task - 1), self.seen(task), self.tasks[task], outputs, model.device)


def run_rounds(
    experiment: Experiment, schedule: Schedule, state: ServerState, exchange: Exchange
) -> Iterator[RoundRecord]:
    """Run the rounds that remain, and change `state` in place. At each yield it is whole and can be saved."""
    rule = experiment.rule_for(state.model.ladder.layouts)
    while state.task < len(schedule.tasks):
        clock = Clock(state.task, state.round, schedule.rounds, state.elapsed)
        this_round = Round(experiment, exchange, clock, schedule.classes(clock.task, state.model))
        state.model = _with_selections(state.model, experiment, clock)
        if state.elapsed == 0 and experiment.settings.model.pretrained:
            fit_to_clients(experiment, state, this_round)
        train_round(experiment, rule, state, this_round)
        state.elapsed += 1
        state.round += 1
        if this_round.record.ends_task:
            # A choice by magnitude follows the final weights.
            state.model = _with_selections(state.model, experiment, clock)
            end_task(experiment, state, this_round)
            state.task += 1
            state.round = 0
        yield this_round.record


def skip_rounds(schedule: Schedule, state: ServerState, exchange: Exchange) -> Iterator[RoundRecord]:
    """End each task that remains in one round, which leaves the model as it is."""
    while state.task < len(schedule.tasks):
        record = exchange.begin_round(Clock(state.task, round=0, rounds=1, elapsed=state.elapsed))
        state.elapsed += 1
        state.task += 1
        yield record


def _with_selections(model: GlobalModel, experiment: Experiment, clock: Clock) -> GlobalModel:
    """`model` with the part of the weights that the scheme gives each tier in this round."""
    settings = experiment.settings
    scheme = experiment.scheme
    layouts = model.ladder.layouts
    tiers = []
    for tier, layout, budget in zip(model.tiers, layouts, settings.fleet.budgets, strict=True):
        rng = generator(settings.seed, "selection", clock.task, clock.round)
        selection = scheme.select(Assignment(layout, budget, layouts[0], model.weights, clock, rng))
        if scheme.trains_smaller_tiers and (selection.channels or selection.threshold):
            raise DrodError(f"{settings.method.scheme} trains smaller tiers, so it must select prefixes.")
        tiers.append(replace(tier, selection=selection))
    return replace(model, tiers=tuple(tiers))
