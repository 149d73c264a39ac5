"""The server's side of a run that trains slices of one network: its checks, its state and its scoring."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from pydantic import JsonValue, TypeAdapter

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.machine import require_memory
from drod.answers.output import Outputs
from drod.answers.rule import Rule
from drod.data import Scenario
from drod.data.aliases import Aliases, ClassMap
from drod.data.dataset import Images
from drod.data.scenario import pool_tasks
from drod.exchange.payload import to_arrays
from drod.exchange.rounds import Exchange, RoundRecord
from drod.methods.experiment import Experiment, assemble
from drod.methods.one_way import clear, closed_blocks
from drod.nn.engine import Workers, choose_runtime
from drod.nn.ladder import Ladder
from drod.nn.model import GlobalModel
from drod.nn.preprocessing import resident
from drod.nn.tensors import Tensors
from drod.privacy.fixed_point import Arrays
from drod.results.schema import TierPlan
from drod.results.scoring import Score
from drod.runs import CHECKPOINT_FILE
from drod.runs.folder import check_folder
from drod.runs.history import History
from drod.runs.learner import ClientSource, Forgetting
from drod.runs.parent import read_parent
from drod.settings import Settings, load_settings
from drod.settings.privacy_checks import check_groups
from drod.trained import revision
from drod.trained.checkpoint import CheckpointWriter, RunState, earlier_choice, read_checkpoint
from drod.trained.class_sums import propose_rules
from drod.trained.evaluation import ScoredSet, outputs_of, score, stale_statistics_warnings
from drod.trained.gpu_check import checked_runtime
from drod.trained.growth import answering_as_before, grown_clients, grown_ladder, grown_server
from drod.trained.limits import limit_warnings, limits_as_begun
from drod.trained.local import ClientState
from drod.trained.memory import check_memory, round_bytes
from drod.trained.messages import to_tensors
from drod.trained.model import TrainedModel, write_model
from drod.trained.plan import budget_warnings, describe_tiers
from drod.trained.pretrained import read_pretrained, with_pretrained
from drod.trained.rounds import Schedule, ServerState, run_rounds, skip_rounds
from drod.trained.simulation import SimulatedClients
from drod.trained.state_store import START, StateStore
from drod.trained.timing import RoundTimer


def resolve(settings: Settings) -> tuple[Settings, dict[str, str]]:
    experiment = assemble(settings)
    return experiment.settings, experiment.plugin_digests


def check_setup(settings: Settings, out: Path, display: Display) -> None:
    # Asking a GPU for its memory would tie this process to it, though another may do the work.
    on_cpu = {"runtime.device": "cpu"} if torch.cuda.device_count() else {}
    _checked(load_settings(settings, on_cpu), out)
    check_groups(settings)


def open_server(settings: Settings, out: Path, source: ClientSource, display: Display) -> "TrainedServer":
    def read_with_plugins(folder: Path) -> RunState | None:
        assemble(settings)  # a plugin may have the checkpoint's backbone
        return read_checkpoint(folder)

    return TrainedServer(settings, out, source, read_parent(settings, out, read_with_plugins), display)


class TrainedServer:
    """The `Server` of this learner."""

    state: RunState

    def __init__(
        self, settings: Settings, out: Path, source: ClientSource, parent: RunState | None, display: Display
    ) -> None:
        self.parent = parent
        self._out = out
        self._display = display
        self._timer = RoundTimer(settings)
        self._trains = not source.update or source.update.has_changes
        self._holds_all_replies = source.holds_all_replies
        self._checkpoint: RunState | None = None
        # `fleet.limits` become budgets once the number of classes is known. An extension keeps its shapes.
        self._needs_budgets = bool(settings.fleet.limits) and not parent
        if self._needs_budgets and (classes := source.class_count(settings)) is not None:
            settings = limits_as_begun(settings, classes, out)
            self._needs_budgets = False
        self._experiment = assemble(settings) if self._needs_budgets else _checked(settings, out)
        is_new = not parent and not (out / CHECKPOINT_FILE).exists()
        self._pretrained = (
            read_pretrained(settings, display) if is_new and settings.model.pretrained else None
        )

    @property
    def settings(self) -> Settings:
        return self._experiment.settings

    @property
    def plugin_digests(self) -> dict[str, str]:
        return self._experiment.plugin_digests

    def edit_classes(self, aliases: Aliases) -> None:
        assert self.parent
        places = ClassMap.of(self.parent.history.classes, aliases).places
        self._trains |= len(set(places.tolist()) - {-1}) < (places >= 0).sum()  # merged outputs need it
        revision.edit_classes(self.parent, aliases)

    def forget(self, photos: Images) -> Forgetting:
        assert self.parent
        return revision.forget_in_run(self.parent, photos)

    def lay_out(self, scenario: Scenario) -> Scenario:
        if self._experiment.continual.pools_tasks:
            scenario = pool_tasks(scenario, first=len(self.parent.history.tasks) if self.parent else 0)
            if self.parent:
                method = self.settings.continual.method
                warning = f"{method} keeps no old images, so extending it is fine-tuning on the new ones."
                scenario = replace(scenario, warnings=(*scenario.warnings, warning))
        self.scenario = scenario
        self._choose_shapes()
        self._choose_runtime()
        return scenario

    def read_checkpoint(self) -> RunState | None:
        self._checkpoint = read_checkpoint(self._out)
        return self._checkpoint

    def start(self) -> None:
        self.state = (self._checkpoint or self._first_state()).to(self._runtime.device)
        self._checkpoint = None  # or its tensors would stay in memory to the end

    def describe_tiers(self) -> tuple[tuple[TierPlan, ...], list[str]]:
        ladder = self.state.server.model.ladder
        plans = describe_tiers(ladder, self._experiment)
        # An extension's shapes were matched for a smaller head, and are not solved again.
        if self.parent:
            return plans, limit_warnings(ladder, self._experiment)
        return plans, budget_warnings(plans, self.settings)

    def working(self) -> Workers:
        self._workers = Workers(self._runtime)
        return self._workers

    def simulated_clients(self) -> SimulatedClients:
        ladder = self.state.server.model.ladder
        return SimulatedClients(
            self._experiment,
            ladder,
            self.state.clients,
            self.scenario,
            self._runtime,
            self._workers,
            self._timer,
        )

    def network(self) -> dict[str, JsonValue]:
        return dict(TypeAdapter(Ladder).dump_python(self.state.server.model.ladder, mode="json"))

    @contextmanager
    def checkpoints(self) -> Iterator[Callable[[], None]]:
        with CheckpointWriter(self._out, self._runtime.choice()) as writer:
            yield lambda: writer.save(self.state)

    def rounds_left(self) -> int:
        tasks_left = len(self.scenario.tasks) - self.state.task
        return tasks_left * self._schedule().rounds - self.state.server.round if self._trains else tasks_left

    def rounds(self, exchange: Exchange) -> Iterator[RoundRecord]:
        run = partial(run_rounds, self._experiment) if self._trains else skip_rounds
        for record in run(self._schedule(), self.state.server, exchange):
            seconds, missed = self._timer.end_round()
            record.simulated_seconds = seconds if self.settings.timing.takes_time else None
            # A simulated secure total cannot tell these from clients without images.
            exchange.warn_of(self._experiment.client_names[client] for client in missed)
            yield record

    def propose_rules(self, exchange: Exchange) -> list[Rule]:
        return propose_rules(self.state.server.model, exchange)

    def outputs(self, tier: int, images: Images) -> Outputs:
        model = self.state.server.model.tier_model(tier)
        return outputs_of(model, images, self._runtime.exact_kernels, self._workers)

    def keep_rules(self, arrays: Arrays) -> None:
        self.state.server.rules = to_tensors(arrays)

    def score(self, of_parent: bool) -> list[Score]:
        tasks = self.scenario.tasks
        kernels = self._runtime.exact_kernels if self.state.task == len(tasks) else self._runtime.kernels
        so_far = tasks if self.settings.data.mixes_tasks else tasks[: self.state.task]
        model = self._model(of_parent)
        tiers = map(model.tier_model, range(len(model.tiers)))
        return [score(tier, self._scored, so_far, kernels, self._workers) for tier in tiers]

    def model_payload(self, tier: int, of_parent: bool) -> Tensors:
        return self._model(of_parent).tier_model(tier).to_tensors()

    def score_warnings(self, scores: Sequence[Score]) -> list[str]:
        is_recalibrated = self.settings.train.recalibrate or self._experiment.scheme.recalibrates()
        if is_recalibrated or self.state.task < len(self.scenario.tasks):
            return []
        # The mix of classes that `train.recalibrate` would measure the statistics on.
        by_task = self._scored.by_task
        rows = by_task if any(self._experiment.buffer_slots) else by_task[-1:]
        model = self.state.server.model
        return stale_statistics_warnings(model, self._scored, rows, self._runtime.exact_kernels)

    def write_model(self) -> None:
        data = self.settings.data
        server = self.state.server
        history = self.state.history
        trained = TrainedModel(
            server.model,
            history.classes,
            data.resize,
            data.intensity_range,
            rules=dict(enumerate(history.rules(to_arrays(server.rules)))),
            stand_ins={tier: used for tier, used in enumerate(history.shipped_tiers()) if used != tier},
        )
        write_model(self._out, trained)

    def describe_hardware(self) -> dict[str, str]:
        return self._runtime.describe()

    def hand_over(self, folders: Mapping[str, Path], run: str, is_resumed: bool) -> None:
        for folder, state in zip(folders.values(), self.state.clients, strict=True):
            if not is_resumed:
                StateStore(folder, run).save(START, state)
            elif StateStore(folder, run).is_empty():
                raise DrodError(f"{folder} has lost its replay buffer. Restore it, or choose another --out.")
        self._runtime.kernels.prepare()  # compiled once, for every client to find in the cache

    def take_back(self, folders: Mapping[str, Path], run: str) -> None:
        self.state.clients = [StateStore(folder, run).latest() for folder in folders.values()]
        with CheckpointWriter(self._out) as writer:
            writer.save(self.state)

    def _choose_shapes(self) -> None:
        classes = len(self.scenario.classes)
        if self._needs_budgets:
            self._experiment = _checked(limits_as_begun(self.settings, classes, self._out), self._out)
        if self.parent:
            self._ladder = grown_ladder(self.parent.server.model.ladder, classes)
        else:
            self._ladder = self._experiment.ladder(classes)

    def _choose_runtime(self) -> None:
        """Choose how to compute, and refuse a run that does not fit in memory."""
        experiment = self._experiment
        scenario = self.scenario
        # A real fleet's server has no images, and trains nothing.
        images = experiment.step_images(scenario.largest_shard) if len(scenario.labels) else None
        self._runtime = checked_runtime(experiment, self._display, images, earlier_choice(self._out))
        check_memory(experiment, self._ladder, self._runtime, scenario.largest_shard, len(scenario.labels))
        if self._holds_all_replies:
            sizes = [round_bytes([layout]) for layout in self._ladder.layouts]
            require_memory(
                sum(sizes[tier] for tier in experiment.client_tiers),
                f"A round with {len(experiment.client_tiers):,} clients",
                "Lower model.width, or put clients in smaller tiers.",
            )

    def _schedule(self) -> Schedule:
        tasks = self.scenario.tasks
        if self.settings.data.mixes_tasks:  # any class can come in any task
            tasks = (tuple(range(len(self.scenario.classes))),) * len(tasks)
        return Schedule(tasks, self.scenario.pooled_tasks * self.settings.train.rounds)

    @cached_property
    def _scored(self) -> ScoredSet:
        scenario = self.scenario
        images = resident(scenario.scored_images, self._runtime.device)
        return ScoredSet(images, scenario.scored_labels, scenario.scored_by_task, scenario.scored_clients)

    def _model(self, of_parent: bool) -> GlobalModel:
        if not (of_parent and self.parent):
            return self.state.server.model
        tensors = answering_as_before(self.parent.server, self._ladder, self.settings).to_tensors()
        on_device = {name: tensor.to(self._runtime.device) for name, tensor in tensors.items()}
        return GlobalModel.from_tensors(self._ladder, on_device)

    def _first_state(self) -> RunState:
        experiment = self._experiment
        settings = self.settings
        ladder = self._ladder
        classes = len(self.scenario.classes)
        history = History.empty(self.scenario, len(settings.fleet.budgets), self.plugin_digests)
        if parent := self.parent:
            history.continue_from(parent.history, parent.server.elapsed)
            parent.clients = revision.without_corrected(parent.clients, self.scenario)
            clients = grown_clients(parent, experiment, classes)
            return RunState(settings, grown_server(parent.server, ladder, settings), clients, history)
        model = GlobalModel.initial(ladder, ladder.layouts[0].initial_weights(settings.seed))
        if experiment.is_one_way:
            clear(model.weights, closed_blocks(ladder.layouts))
        if self._pretrained:
            model = with_pretrained(model, self._pretrained)
        empty = ClientState.empty(settings.data.image_size, classes, torch.device("cpu"))
        return RunState(settings, ServerState(model), [empty] * len(experiment.client_tiers), history)


def _checked(settings: Settings, out: Path) -> Experiment:
    """Make every check that needs no data, and return the methods that `settings` name."""
    experiment = assemble(settings)
    runtime = choose_runtime(settings)
    check_memory(experiment, experiment.ladder(classes=2), runtime, largest_shard=1, images=0)
    check_folder(out, experiment.settings, resolve)
    return experiment
