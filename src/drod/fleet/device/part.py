"""One client's part in one run."""

from dataclasses import asdict
from pathlib import Path

import torch

from drod._utils.display import Display
from drod._utils.machine import require_memory
from drod.federated.client import Client, ClientState, Shard
from drod.federated.evaluation import ScoredSet, count
from drod.federated.memory import training_bytes
from drod.federated.messages import Request
from drod.fleet.device.holdings import Holdings
from drod.fleet.device.store import START, Moment, StateStore, same_state
from drod.fleet.wire import CURRENT_CLASSES, Done, Plan, Scoring, Work
from drod.methods.continual import Classes
from drod.methods.experiment import Experiment
from drod.nn.engine import Runtime, Workers
from drod.nn.model import GlobalModel, Ladder, Tier, TierModel
from drod.nn.preprocessing import resident
from drod.nn.slicing import Selection
from drod.nn.tensors import Tensors
from drod.runs.extension.growth import grown_client
from drod.runs.held_out import LABELS_FILE, PIXELS_FILE, has_held_out, read_held_out, write_held_out
from drod.runs.model_file import TrainedModel, write_model


class Part:
    def __init__(
        self,
        folder: Path,
        name: str,
        experiment: Experiment,
        plan: Plan,
        holdings: Holdings,
        runtime: Runtime,
        workers: Workers,
        display: Display,
    ) -> None:
        self._folder, self._experiment, self._plan, self._display = folder, experiment, plan, display
        self._runtime, self._workers, self._id = runtime, workers, experiment.client_names.index(name)
        self._tier, self._store = experiment.client_tiers[self._id], StateStore(folder, plan.run)

        earlier = [store for run in plan.ancestors if not (store := StateStore(folder, run)).is_empty()]
        held_out = next((read_held_out(one.folder) for one in earlier if has_held_out(one.folder)), None)
        self._stream = stream = holdings.stream(plan, held_out)
        for warning in stream.warnings:
            display.warn(warning)
        self._require_memory()
        if len(stream.scored_labels):
            write_held_out(self._store.folder, stream)
        if self._store.is_empty():
            self._store.save(START, self._first_state(earlier[0] if earlier else None))
        self._images = resident(stream.images, runtime.device)
        self._client = Client(experiment, plan.ladder, runtime, workers.stopping)
        buffered = len(self._store.latest().labels)
        display.note(f"Joined as {name}, in tier {self._tier}, with {buffered:,} buffered images.")

    def work(self, work: Work, tensors: Tensors) -> tuple[Done, Tensors]:
        """The new state is on disk before the reply leaves."""
        tensors = self._on_device(tensors)
        classes = Classes(work.old_classes, work.seen_classes, tensors.pop(CURRENT_CLASSES))
        request = Request(work.kind, self._id, work.clock, classes, work.tier, tensors, work.threshold)
        (rows,) = self._stream.shards[work.clock.task]
        moment = Moment(work.clock.elapsed + 1, work.step)
        state = ClientState.from_tensors(self._on_device(self._store.before(moment).to_tensors()))
        reply, after = self._client.handle(
            request, Shard(self._images, rows, self._stream.labels[rows]), state
        )
        if not same_state(state, after):
            self._store.save(moment, after)
        if work.kind == "train":
            outcome = f"{reply.examples:,} images, loss {reply.loss:.2f}" if reply.examples else "no images"
            self._display.note(f"{str(work.clock).capitalize()}: {outcome}.")
        return Done(examples=reply.examples, loss=reply.loss), reply.tensors

    def score(self, scoring: Scoring, tensors: Tensors) -> Tensors:
        stream, runtime = self._stream, self._runtime
        model = TierModel.from_tensors(self._plan.ladder.layouts[scoring.tier], self._on_device(tensors))
        images = resident(stream.scored_images, torch.device("cpu"))
        scored = ScoredSet(images, stream.scored_labels, stream.scored_by_task)
        counts = count(model, scored, stream.tasks[: scoring.tasks], runtime.exact_kernels, self._workers)
        return {name: torch.from_numpy(array) for name, array in asdict(counts).items()}

    def keep_final(self, tensors: Tensors) -> None:
        """The client's folder becomes a finished run with one tier. Each run's own folder has a copy."""
        ladder = Ladder(self._plan.ladder.network, (self._plan.ladder.shapes[self._tier],))
        own = TierModel.from_tensors(ladder.layouts[0], tensors)
        model = GlobalModel(ladder, own.weights, (Tier(Selection(own.layout), own.statistics),))
        trained = TrainedModel(model, self._plan.classes, self._experiment.settings.data.resize)
        for name in (PIXELS_FILE, LABELS_FILE):  # an earlier run's, whose labels may mean other classes
            (self._folder / name).unlink(missing_ok=True)
        for folder in (self._store.folder, self._folder):
            write_model(folder, trained)
        if len(self._stream.scored_labels):
            write_held_out(self._folder, self._stream)
        self._store.forget_history()
        self._display.note(
            f"The run is over. {self._folder} holds this client's final model, for predict and export."
        )

    def _first_state(self, earlier: StateStore | None) -> ClientState:
        classes = len(self._plan.classes)
        if earlier:
            return grown_client(earlier.latest(), self._id, self._plan.first_task, self._experiment, classes)
        return ClientState.empty(self._experiment.settings.data.image_size, classes, torch.device("cpu"))

    def _require_memory(self) -> None:
        images = self._experiment.step_images(max(len(rows) for (rows,) in self._stream.shards))
        require_memory(
            training_bytes(self._plan.ladder.layouts[self._tier], images),
            f"Training tier {self._tier}",
            "Put this client in a smaller tier, or lower train.batch.",
            available=self._runtime.memory_bytes(),
        )

    def _on_device(self, tensors: Tensors) -> Tensors:
        return {name: tensor.to(self._runtime.device) for name, tensor in tensors.items()}
