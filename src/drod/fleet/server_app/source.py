"""A real fleet as the driver's `ClientSource`, for a single run and for a service's update alike."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod._utils.files import make_private_folder
from drod.data import Dataset, Labelled, Scenario, Split, load_labelled
from drod.data.aliases import Aliases, with_aliases
from drod.data.catalog import MAX_CLASSES
from drod.data.names import distinct_spellings, tidy
from drod.data.per_photo import listed_tasks
from drod.data.scenario import HeldOut, split_by_task
from drod.data.tasks import TaskPlan, plan_tasks, task_order
from drod.exchange.messages import ClassList
from drod.fleet.server_app.dispatcher import Dispatcher
from drod.fleet.server_app.record import FleetRecord, new_plan, read_record
from drod.fleet.server_app.settings import NO_SOURCE
from drod.fleet.server_app.totals import Totals
from drod.fleet.server_app.transport import FleetTransport
from drod.runs import CHECKPOINT_FILE
from drod.runs.extension.scenario import after_earlier_tasks
from drod.runs.learner import Server, State, Update
from drod.settings import Settings
from drod.settings.data import DataSettings


class Start(Protocol):
    """How a run with real clients begins: by itself, or as an update of a service."""

    @property
    def update(self) -> Update | None: ...

    @property
    def aliases(self) -> Aliases:
        """The former names of classes, which the server's test set may still use."""

    @property
    def totals(self) -> Totals: ...

    def dispatcher(self, settings: Settings, plugin_digests: Mapping[str, str]) -> Dispatcher:
        """Called once, when the clients are first needed."""

    def gather(self, dispatcher: Dispatcher) -> list[ClassList]:
        """Wait until the run can begin, and return what its clients have to teach."""

    def go_on_from(self, server: Server, folder: Path) -> HeldOut | None:
        """Prepare the run being extended, and return the server's test images in it, if they still count."""

    def run_ids(self, settings: Settings) -> tuple[str, ...]:
        """The id of a new run, and then those of the runs whose state its clients go on from."""


class FleetClients:
    """A new run's classes and tasks come from the clients, and a resumed run's from its `FleetRecord`."""

    holds_all_replies = True  # they come in any order, and are merged in the order of the clients

    transport: FleetTransport
    """Set once the clients are connected."""

    def __init__(self, out: Path, start: Start, display: Display) -> None:
        self.update = start.update
        self.clients_score = True
        self.record = read_record(out)
        self._out = out
        self._start = start
        self._display = display
        self._class_lists: list[ClassList] | None = None
        if not self.record and (out / CHECKPOINT_FILE).exists():
            raise DrodError(f"{out} holds a run that no fleet's server began. Choose another --out.")

    @cached_property
    def dispatcher(self) -> Dispatcher:
        return self._start.dispatcher(self._settings, self._plugin_digests)

    @property
    def has_gathered(self) -> bool:
        """Whether the clients have had their time to find the server."""
        return self._class_lists is not None

    def class_count(self, settings: Settings) -> int | None:
        return len(self.record.plan.classes) if self.record else None

    def scenario(self, server: Server) -> Scenario:
        """It has no training images, and no others either unless the server has a test set."""
        self._settings = server.settings
        self._plugin_digests = server.plugin_digests
        data = server.settings.data
        parent = server.parent
        earlier = self._start.go_on_from(server, Path(data.extends)) if parent else None
        test_set = None if data.source == NO_SOURCE else load_labelled(data, self._display)
        if test_set:
            self._display.note(test_set.note)
        self.clients_score = not test_set
        if self.record:
            self._tasks = self.record.plan.new_tasks()
            self._fingerprint = self.record.fingerprint
        else:
            self._tasks, self._fingerprint = self._ask_for_tasks(parent)
        scenario = split_by_task(
            with_aliases(_as_test_split(test_set, data), self._start.aliases), self._tasks, validation=0
        )
        old_tasks = parent.history.tasks if parent else ()
        scenario = after_earlier_tasks(scenario, old_tasks, earlier if test_set else None)
        scenario = replace(scenario, pooled_tasks=self.record.pooled_tasks if self.record else 1)
        if test_set:
            return self._with_test_set(scenario, test_set)
        scored_on: Literal["validation", "test"] = "validation" if data.validation else "test"
        return replace(scenario, scored_on=scored_on, fingerprint=self._fingerprint)

    @contextmanager
    def connect(self, server: Server) -> Iterator[FleetTransport]:
        self.record = record = self.record or self._new_record(server)
        # A run that stopped before its first checkpoint has had its shapes solved again.
        record.plan = record.plan.model_copy(update={"ladder": server.network()})
        make_private_folder(self._out)
        record.write(self._out)
        self.dispatcher.clients.announce(record.plan, self._out)
        if server.rounds_left():
            self.gather()
        self.open_transport(server.settings)
        yield self.transport

    def open_transport(self, settings: Settings) -> None:
        assert self.record
        plan = self.record.plan
        last_task = None if self.update else len(plan.tasks) - 1
        self.transport = FleetTransport(
            self.dispatcher, self._start.totals, plan.run, settings, self._display, last_task
        )

    def gather(self) -> list[ClassList]:
        if self._class_lists is None:
            self._class_lists = self._start.gather(self.dispatcher)
        return self._class_lists

    def _ask_for_tasks(self, parent: State | None) -> tuple[TaskPlan, str]:
        """The tasks that the clients' classes make, and a fingerprint of all their data."""
        class_lists = self.gather()
        known = parent.history.classes if parent else ()
        # Under --watch each batch has the list that held when it was sealed.
        if self._settings.privacy.adds_noise and not any(client.classes for client in class_lists):
            tasks = listed_tasks(self._settings, known)
        else:
            tasks = _merge_class_lists(class_lists, self._settings, known)
        self._display.note(f"New classes: {listing(tasks.classes[len(known) :]) or 'none'}.")
        fingerprints = [parent.history.data_fingerprint] if parent else []
        fingerprints += [client.fingerprint for client in class_lists]
        return tasks, _digest(repr(fingerprints).encode())

    def _with_test_set(self, scenario: Scenario, test_set: Labelled) -> Scenario:
        if not len(scenario.scored_labels):
            raise DrodError(
                f"{self._settings.data.source} has none of the clients' classes: "
                f"{listing(scenario.classes)}. Name them alike, or leave --data out."
            )
        images = np.ascontiguousarray(scenario.scored_images)
        fingerprint = _digest(self._fingerprint.encode(), images.data, scenario.scored_labels.data)
        return replace(scenario, fingerprint=fingerprint, warnings=(*test_set.warnings, *scenario.warnings))

    def _new_record(self, server: Server) -> FleetRecord:
        scenario = server.scenario
        plan = new_plan(server, self._start.run_ids(server.settings))
        task_names = () if scenario.pooled_tasks > 1 else self._tasks.names
        plan = plan.model_copy(update={"first_task": server.state.task, "task_names": task_names})
        return FleetRecord(plan=plan, pooled_tasks=scenario.pooled_tasks, fingerprint=self._fingerprint)


def _merge_class_lists(lists: Sequence[ClassList], settings: Settings, known: tuple[str, ...]) -> TaskPlan:
    """Match the clients' classes and tasks by name.

    A class that `data.class_order` lists is taught even if no client has it yet, so a late one can bring it.
    """
    order = settings.data.class_order
    taught = set() if order == "shuffled" else {tidy(name) for name in order} - set(known)
    named: dict[str, set[str]] = {}
    # The fullest list of tasks is the best guide to their order.
    for client in sorted(lists, key=lambda client: -len(client.tasks)):
        spelled = distinct_spellings({*client.classes}.union(*client.tasks.values()), {*known, *taught})
        taught |= set(spelled.values())
        for task, names in client.tasks.items():
            named.setdefault(task, set()).update(spelled[name] for name in names)
    if not 0 < len(taught) <= MAX_CLASSES:
        raise DrodError(
            f"The clients hold {len(taught):,} classes, and a run takes 1 to {MAX_CLASSES:,}. "
            "Check their --data."
        )
    if named := {task: named[task] for task in task_order(list(named))}:
        named[list(named)[-1]] |= taught.difference(*named.values())
    return plan_tasks(sorted(taught), taught, named, settings, known)


def _as_test_split(test_set: Labelled | None, data: DataSettings) -> Dataset:
    no_images = np.zeros((0, data.image_size, data.image_size, 3), np.uint8)
    images, labels, classes = test_set[:3] if test_set else (no_images, np.zeros(0, np.int64), ())
    keys = np.zeros(len(labels), np.uint64)
    return Dataset(
        Split(no_images, labels[:0], keys[:0]), Split(images, labels, keys), classes, fingerprint=""
    )


def _digest(*parts: bytes | memoryview) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part)
    return hashed.hexdigest()[:16]
