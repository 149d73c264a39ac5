"""A server's run in its folder: planned with the clients, resumed, or found finished."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod._utils.machine import require_memory
from drod.data import Stream, load_labelled
from drod.federated.memory import check_memory, round_bytes
from drod.federated.server import Schedule
from drod.fleet.coordinator.agreement import Agreement, agree
from drod.fleet.coordinator.dispatcher import Dispatcher
from drod.fleet.coordinator.farewell import deliver_tiers
from drod.fleet.coordinator.patience import Patience
from drod.fleet.coordinator.record import FleetRecord, digest, new_run_id, read_record
from drod.fleet.coordinator.remote import RemoteClients
from drod.fleet.coordinator.settings import NO_SOURCE
from drod.fleet.coordinator.stream import server_stream
from drod.fleet.link import Link
from drod.fleet.wire import Census, Plan
from drod.methods.experiment import Experiment, assemble
from drod.nn.engine import Runtime, Workers
from drod.results.schema import Results
from drod.runs.checkpoint import CHECKPOINT_FILE, RunState
from drod.runs.extension.growth import grown_ladder
from drod.runs.extension.parent import read_final_state
from drod.runs.limits import meet_limits
from drod.runs.model_file import read_model
from drod.runs.pretrained_start import read_pretrained
from drod.runs.simulate.in_folder import prepare, run_in_folder
from drod.runs.simulate.start import extended_state, first_state
from drod.runs.simulate.training import Stopwatch
from drod.runs.simulate.transport import Clients
from drod.settings import Settings

OpenLink = Callable[[], AbstractContextManager[Link]]


class FleetRun:
    """What needs no client is checked on construction. The link is opened only if there is work for it."""

    def __init__(
        self, settings: Settings, out: Path, patience: Patience, open_link: OpenLink, display: Display
    ) -> None:
        self._out, self._patience, self._open_link, self._display = out, patience, open_link, display
        self._stopwatch, self._cleanup = Stopwatch(), ExitStack()
        self._record = read_record(out)
        self._has_gathered = False
        has_checkpoint = (out / CHECKPOINT_FILE).exists()
        if has_checkpoint and not self._record:
            raise DrodError(f"{out} holds a run that no fleet's server began. Choose another --out.")
        self._earlier = Path(settings.data.extends) if settings.data.extends else None
        self._finished = read_final_state(self._earlier, settings, out) if self._earlier else None
        self._experiment = assemble(settings)
        if self._record or not self._needs_budgets():
            self._prepare(len(self._record.plan.classes) if self._record else 0)
        starts_pretrained = settings.model.pretrained and not self._earlier and not has_checkpoint
        self._pretrained = read_pretrained(settings, display) if starts_pretrained else None
        self._test_set = None if settings.data.source == NO_SOURCE else load_labelled(settings.data, display)
        if self._test_set:
            display.note(self._test_set.note)

    def run(self) -> Results:
        out = self._out
        with self._cleanup:
            self._record = record = self._record or self._plan()
            experiment, plan = self._experiment, record.plan
            stream = server_stream(experiment.settings.data, record, self._test_set)
            check_memory(experiment, plan.ladder, self._runtime, largest_shard=0, images=0)
            _check_traffic(experiment, plan)

            def start() -> RunState:
                record.write(out)
                if self._finished:
                    return extended_state(experiment, plan.ladder, stream, self._finished)
                return first_state(experiment, plan.ladder, stream, self._pretrained)

            schedule = Schedule(plan.tasks, record.pooled_tasks * experiment.settings.train.rounds)
            results = run_in_folder(
                experiment,
                self._runtime,
                stream,
                schedule,
                start,
                out,
                self._display,
                self._stopwatch,
                self._connect,
            )
            self._display.note(f"The model, the results and report.html are in {out}.")
            self._deliver(record)
            return results

    @cached_property
    def _dispatcher(self) -> Dispatcher:
        link = self._cleanup.enter_context(self._open_link())
        dispatcher = Dispatcher(link, self._experiment, self._patience, self._display)
        if self._record:
            dispatcher.announce(self._record.plan)
        return dispatcher

    def _gather(self) -> list[Census]:
        self._has_gathered = True
        return self._dispatcher.gather()

    def _needs_budgets(self) -> bool:
        return bool(self._experiment.settings.fleet.limits) and not self._earlier

    def _prepare(self, classes: int) -> None:
        settings = self._experiment.settings
        settings = meet_limits(settings, classes) if self._needs_budgets() else settings
        self._experiment, self._runtime = prepare(settings, self._out)

    def _plan(self) -> FleetRecord:
        censuses, finished = self._gather(), self._finished
        known, old_tasks = (finished.ledger.classes, finished.ledger.tasks) if finished else ((), ())
        agreed, pooled = agree(censuses, self._experiment.settings, known), 1
        if self._experiment.continual.pools_tasks:
            pooled = len(agreed.tasks)
            agreed = Agreement(agreed.classes, (tuple(sorted(set().union(*agreed.tasks))),), ())
        self._prepare(count := len(agreed.classes))
        ladder = (
            grown_ladder(finished.server.model.ladder, count) if finished else self._experiment.ladder(count)
        )
        plan = Plan(
            run=new_run_id(),
            ancestors=self._ancestors(),
            classes=agreed.classes,
            tasks=old_tasks + agreed.tasks,
            first_task=len(old_tasks),
            task_names=agreed.task_names,
            budgets=self._experiment.settings.fleet.budgets,
            ladder=ladder,
        )
        self._display.note(f"New classes: {listing(agreed.classes[len(known) :]) or 'none'}.")
        self._dispatcher.announce(plan)
        fingerprints = [finished.ledger.data_fingerprint] if finished else []
        fingerprints += [census.fingerprint for census in censuses]
        return FleetRecord(plan=plan, pooled_tasks=pooled, fingerprint=digest(repr(fingerprints).encode()))

    def _ancestors(self) -> tuple[str, ...]:
        if not self._earlier:
            return ()
        if not (record := read_record(self._earlier)):
            self._display.warn(
                f"{self._earlier} is not this fleet's run, so the clients have no buffers from it."
            )
            return ()
        return (record.plan.run, *record.plan.ancestors)

    @contextmanager
    def _connect(
        self, experiment: Experiment, runtime: Runtime, stream: Stream, state: RunState, workers: Workers
    ) -> Iterator[Clients]:
        if not self._has_gathered and state.server.task < len(stream.tasks):
            self._gather()
        remote = RemoteClients(self._dispatcher, experiment, state, self._display)
        yield Clients(remote, None if self._test_set else remote.score)

    def _deliver(self, record: FleetRecord) -> None:
        if not (owed := [name for name in self._experiment.client_names if name not in record.delivered]):
            return
        owed = [name for name in self._dispatcher.expected() if name in owed]
        model = read_model(self._out).model
        # If no round was left, the clients have not yet had time to find the server.
        delivered = deliver_tiers(self._dispatcher, self._experiment, model, owed, not self._has_gathered)
        record.delivered += sorted(delivered)
        record.write(self._out)
        if waiting := [name for name in owed if name not in record.delivered]:
            self._display.warn(
                f"These clients lack their final tier: {listing(waiting)}. "
                "Repeat this command while they run, and they get it."
            )


def _check_traffic(experiment: Experiment, plan: Plan) -> None:
    """Replies are merged in the order of the clients, so a round's are all in memory at once."""
    sizes = [round_bytes([layout]) for layout in plan.ladder.layouts]
    require_memory(
        sum(sizes[tier] for tier in experiment.client_tiers),
        f"A round with {len(experiment.client_tiers):,} clients",
        "Lower model.width, or put clients in smaller tiers.",
    )
