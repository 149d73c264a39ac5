"""The simulator: one dataset is partitioned among the clients, and each is a job on a worker thread."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from drod._utils.display import Display
from drod._utils.errors import listing
from drod._utils.files import as_path
from drod.data import Scenario, announce, class_count, load_dataset, make_scenario
from drod.data.names import letters
from drod.federated.client import Client, ClientState, Shard
from drod.federated.messages import Reply, Request
from drod.methods.experiment import Experiment
from drod.nn.engine import Runtime, Workers
from drod.nn.preprocessing import resident
from drod.results.schema import RESULTS_FILE, Results, read_results
from drod.runs import CONFIG_FILE
from drod.runs.checkpoint import RunState, read_checkpoint
from drod.runs.client_source import Clients, Run
from drod.runs.driver import drive
from drod.runs.earlier_reading import predates_checks, read_as_begun, without_grouping
from drod.runs.extension.scenario import after_earlier_tasks
from drod.runs.folder import check_holds_buffers
from drod.runs.held_out import read_held_out, read_seen
from drod.settings import Settings
from drod.settings.data import DataSettings
from drod.settings.keys import digest


def simulate(settings: Settings, out: Path, display: Display) -> Results:
    check_holds_buffers(out)
    return drive(settings, out, SimulatedClients(settings, out, display), display)


class SimulatedClients:
    """The `ClientSource` of `drod run`, `extend` and `sweep`."""

    holds_all_replies = False

    def __init__(self, settings: Settings, out: Path, display: Display) -> None:
        self._out, self._display = out, display
        if settings.data.extends:
            check_holds_buffers(as_path(settings.data.extends))

    def class_count(self, settings: Settings) -> int:
        return class_count(settings.data, self._display)

    def scenario(self, experiment: Experiment, parent: RunState | None) -> Scenario:
        data, read = experiment.settings.data, partial(self._read, experiment, parent)
        if parent and predates_checks(as_path(data.extends) / CONFIG_FILE):
            data = without_grouping(data)
        if predates_checks(self._out / CONFIG_FILE) and (begun := _stored_fingerprint(self._out)):
            data = read_as_begun(data, read, lambda scenario: scenario.fingerprint == begun)
        return read(data, self._display)

    def _read(
        self, experiment: Experiment, parent: RunState | None, data: DataSettings, display: Display
    ) -> Scenario:
        known = parent.history.classes if parent else ()
        held_out = read_held_out(as_path(data.extends)) if parent else None
        dataset = load_dataset(data, display, known)
        announce(dataset, data.source, display)
        scenario = make_scenario(dataset, experiment.settings, known)
        if not parent:
            return scenario
        seen = read_seen(as_path(data.extends))
        if not seen and not set(known).isdisjoint(dataset.classes):
            display.warn(
                f"{data.extends} has no record of its training images. If some of them are among the new "
                "test images, the score is too high."
            )
        scenario = after_earlier_tasks(scenario, parent.history.tasks, held_out, seen)
        return self._as_extension(scenario, experiment, parent, display)

    @contextmanager
    def connect(self, run: Run) -> Iterator[Clients]:
        client = Client(run.experiment, run.state.server.model.ladder, run.runtime, run.workers.stopping)
        yield Clients(LocalTransport(client, run.state.clients, run.scenario, run.runtime, run.workers))

    def _as_extension(
        self, scenario: Scenario, experiment: Experiment, parent: RunState, display: Display
    ) -> Scenario:
        """Tell the user what is new, and make the fingerprint cover the parent too."""
        known = parent.history.classes
        added = scenario.classes[len(known) :]
        more = [known[label] for label in np.unique(scenario.labels) if label < len(known)]
        display.note(f"New classes: {listing(added) or 'none'}. More examples of: {listing(more) or 'none'}.")
        by_letters = {letters(name): name for name in known if letters(name)}
        warnings = [
            f"{name} becomes a new class beside {twin}. If they are one, spell them alike."
            for name in added
            if (twin := by_letters.get(letters(name)))
        ]
        if experiment.continual.pools_tasks:
            method = experiment.settings.continual.method
            warnings.append(f"{method} keeps no old images, so extending it is fine-tuning on the new ones.")
        lineage = f"{parent.history.data_fingerprint} {digest(parent.settings)} {scenario.fingerprint}"
        fingerprint = hashlib.sha256(lineage.encode()).hexdigest()[:16]
        return replace(scenario, fingerprint=fingerprint, warnings=(*scenario.warnings, *warnings))


def _stored_fingerprint(out: Path) -> str | None:
    if (out / RESULTS_FILE).exists():
        return read_results(out).data_fingerprint
    return state.history.data_fingerprint if (state := read_checkpoint(out)) else None


class LocalTransport:
    def __init__(
        self,
        client: Client,
        states: list[ClientState],
        scenario: Scenario,
        runtime: Runtime,
        workers: Workers,
    ) -> None:
        """`states` is kept up to date in place."""
        self._client, self._states, self._scenario, self._workers = client, states, scenario, workers
        self._images = resident(scenario.images, runtime.device)

    def __call__(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Reply]]:
        for request, reply, state in self._workers.map(self._deliver, requests):
            self._states[request.client] = state
            yield request, reply

    def _deliver(self, request: Request) -> tuple[Request, Reply, ClientState]:
        rows = self._scenario.shards[request.clock.task][request.client]
        shard = Shard(self._images, rows, self._scenario.labels[rows])
        return request, *self._client.handle(request, shard, self._states[request.client])
