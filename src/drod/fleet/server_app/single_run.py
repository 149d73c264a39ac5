"""`drod fleet server` without `--watch`: wait for the clients, drive one run, and send the final models."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

import numpy as np

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod.data.aliases import Aliases
from drod.data.scenario import HeldOut
from drod.exchange.messages import ClassList
from drod.fleet import gate, wire
from drod.fleet.link import Link
from drod.fleet.server_app.client_manager import ClientManager
from drod.fleet.server_app.dispatcher import Dispatcher
from drod.fleet.server_app.judging import count_pairs
from drod.fleet.server_app.record import new_run_id, read_record
from drod.fleet.server_app.source import FleetClients
from drod.fleet.server_app.totals import TOTALS_FOLDER, TotalFiles
from drod.fleet.server_app.transport import send_final_models
from drod.fleet.server_app.waiting import WaitPolicy
from drod.fleet.shared_settings import handshake
from drod.learners import learner_for, open_model
from drod.results.schema import Results
from drod.runs.driver import drive
from drod.runs.held_out import has_held_out, read_held_out
from drod.runs.learner import Server
from drod.settings import Settings
from drod.settings.privacy_checks import check_groups


def run_server(
    settings: Settings,
    out: Path,
    policy: WaitPolicy,
    open_link: Callable[[], AbstractContextManager[Link]],
    display: Display,
    margin: float = gate.MARGIN,
) -> Results:
    """Drive the run in `out`, then send the final models. The link is opened only if it is needed.

    An extension is sent only if no tier has clearly lost more than `margin` points.
    """
    check_groups(settings)
    with ExitStack() as stack:
        start = RunStart(out, policy, lambda: stack.enter_context(open_link()), display)
        clients = FleetClients(out, start, display)
        results = drive(learner_for(settings), settings, out, clients, display)
        display.note(f"The model, the results and report.html are in {out}.")
        _require_no_worse(clients, results.config, out, margin, display)
        start.totals.clear()
        _send_owed_models(clients, out, settings.fleet.members(), display)
        return results


class RunStart:
    """The `Start` of a single run."""

    update = None

    def __init__(
        self, out: Path, policy: WaitPolicy, open_link: Callable[[], Link], display: Display
    ) -> None:
        self.totals = TotalFiles(out / TOTALS_FOLDER)
        self.aliases: Aliases = {}
        self._policy = policy
        self._open_link = open_link
        self._display = display

    def dispatcher(self, settings: Settings, plugin_digests: Mapping[str, str]) -> Dispatcher:
        members = settings.fleet.members()

        def greet(name: str) -> wire.Handshake | wire.Refusal:
            if name in members:
                return handshake(settings, plugin_digests, name)
            return wire.Refusal(
                reason="It was added after this run began, and can join the next run or extension."
            )

        clients = ClientManager(self._open_link(), greet, self._display)
        return Dispatcher(clients, members, self._policy, self._display)

    def gather(self, dispatcher: Dispatcher) -> list[ClassList]:
        return dispatcher.wait_for_clients()

    def go_on_from(self, server: Server, folder: Path) -> HeldOut | None:
        return read_held_out(folder) if has_held_out(folder) else None

    def run_ids(self, settings: Settings) -> tuple[str, ...]:
        if extends := settings.data.extends:
            if earlier := read_record(Path(extends)):
                return new_run_id(), earlier.plan.run, *earlier.plan.ancestors
            self._display.warn(f"{extends} is not this fleet's run, so the clients have kept nothing of it.")
        return (new_run_id(),)


def _require_no_worse(
    clients: FleetClients, settings: Settings, out: Path, margin: float, display: Display
) -> None:
    """Put an extension through the gate, unless its clients have begun to get it."""
    record = clients.record
    if not (record and settings.data.extends) or record.delivered or margin >= gate.NO_GATE:
        return
    before = open_model(Path(settings.data.extends))
    if record.paired_counts is None:
        if clients.clients_score:
            clients.dispatcher.clients.announce(record.plan, out)
            clients.gather()
            clients.open_transport(settings)
        pairs = count_pairs(clients, settings, before, open_model(out), out)
        record.paired_counts = [counts.tolist() for counts, _ in pairs]
        record.write(out)
    plan = record.plan
    taught = set().union(*plan.tasks[plan.first_task :])
    new_classes = len(plan.classes) - len(before.classes)
    verdicts = [
        gate.judge(np.array(counts), before.classes, taught, new_classes, margin)
        for counts in record.paired_counts
    ]
    if gate.refuses(verdicts):
        raise DrodError(
            "No client gets this model, which is worse than the one that it extends. "
            f"{gate.explain(verdicts)}\nCheck the new labels, and extend again into another --out. To send "
            f"it all the same, repeat this command with --margin {gate.NO_GATE}."
        )
    display.note(gate.explain(verdicts))
    if fallen := gate.fallen_classes(verdicts):
        display.warn(f"This model has lost half or more of its right answers for {listing(fallen)}.")


def _send_owed_models(clients: FleetClients, out: Path, tiers: Mapping[str, int], display: Display) -> None:
    """Send its tier of the finished model to each client that does not have it yet."""
    record = clients.record
    if not record or set(tiers) <= set(record.delivered):
        return
    dispatcher = clients.dispatcher
    dispatcher.clients.announce(record.plan, out)
    owed = {name: tiers[name] for name in dispatcher.expected() if name not in record.delivered}
    sent = send_final_models(dispatcher, open_model(out), owed, await_absent=not clients.has_gathered)
    record.delivered += sorted(sent)
    record.write(out)
    if waiting := [name for name in owed if name not in sent]:
        display.warn(
            f"These clients lack their final tier: {listing(waiting)}. "
            "Repeat this command while they run, and they get it."
        )
