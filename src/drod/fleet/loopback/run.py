"""Lends the simulator's run to real processes, and takes the clients' buffers back at the end."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.machine import require_memory
from drod.data import Stream
from drod.fleet.coordinator.dispatcher import Dispatcher
from drod.fleet.coordinator.farewell import deliver_tiers
from drod.fleet.coordinator.patience import Patience
from drod.fleet.coordinator.record import FleetRecord, new_run_id, read_record
from drod.fleet.coordinator.remote import RemoteClients
from drod.fleet.device.store import START, StateStore
from drod.fleet.flower.server_end import flower_link
from drod.fleet.flower.superlink import running_superlink
from drod.fleet.folders.private import write_private
from drod.fleet.folders.reading import ClientFolder
from drod.fleet.folders.writing import check_names, write_fleet
from drod.fleet.loopback.crew import Crew
from drod.fleet.loopback.share import SHARE_FILE, write_share
from drod.fleet.processes import free_address
from drod.fleet.wire import Plan
from drod.methods.experiment import Experiment
from drod.nn.engine import Runtime, Workers
from drod.results.schema import Results
from drod.runs.checkpoint import CheckpointWriter, RunState
from drod.runs.folder import FLEET_FILE
from drod.runs.simulate import simulate
from drod.runs.simulate.transport import Clients
from drod.settings import Settings, to_toml

FLEET_FOLDER = "fleet"
MAX_LOCAL_CLIENTS = 64

# The run's own config.toml may have an earlier `runtime`. This file also marks the folder as ours to rewrite.
_SETTINGS_FILE = "local.toml"
_BYTES_PER_PROCESS = 400 * 10**6
# With every client in every round, the result is the simulator's.
_EVERYONE = Patience(deadline=math.inf, quorum=1)


def rehearse(settings: Settings, out: Path, display: Display) -> Results:
    names, hint = list(settings.fleet.members()), "Lower fleet.clients, or use drod run."
    if len(names) > MAX_LOCAL_CLIENTS:
        raise DrodError(f"A local fleet starts a process for each client, up to {MAX_LOCAL_CLIENTS}. {hint}")
    check_names(names)
    require_memory(len(names) * _BYTES_PER_PROCESS, f"Starting {len(names)} clients", hint)
    home = out / FLEET_FOLDER
    if not (config := home / _SETTINGS_FILE).exists() and any(home.glob("[!.]*")):
        raise DrodError(
            f"{home} is not a local fleet's folder, and would be overwritten. Choose another --out."
        )

    @contextmanager
    def connect(
        experiment: Experiment, runtime: Runtime, stream: Stream, state: RunState, workers: Workers
    ) -> Iterator[Clients]:
        address = free_address()
        write_private(config, to_toml(experiment.settings))
        server, folders = write_fleet(home, experiment.settings, address)
        plan = _hand_over(experiment, stream, state, folders, out)
        with ExitStack() as stack:
            superlink = stack.enter_context(running_superlink(server, address))
            for client, folder in enumerate(folders.values()):
                stack.callback((folder.path / SHARE_FILE).unlink, missing_ok=True)
                write_share(folder.path, stream, client)
            runtime.kernels.prepare()  # compiled once, for every client to find in the cache
            crew = stack.enter_context(Crew(folders, config, display))
            link = stack.enter_context(flower_link(server, superlink, crew.watch, display))
            display.note(f"Starting {len(folders)} clients, with Flower's SuperLink on {address}.")
            crew.start()
            dispatcher = Dispatcher(link, experiment, _EVERYONE, display)
            dispatcher.announce(plan)
            dispatcher.gather()
            yield Clients(RemoteClients(dispatcher, experiment, state, display))
            deliver_tiers(dispatcher, experiment, state.server.model, folders, await_absent=True)
        _take_back(plan, state, folders, out)

    return simulate(settings, out, display, connect)


def _hand_over(
    experiment: Experiment, stream: Stream, state: RunState, folders: dict[str, ClientFolder], out: Path
) -> Plan:
    """Move the buffers from the checkpoint to the clients, unless they have them already."""
    if record := read_record(out):
        for folder in folders.values():
            if StateStore(folder.path, record.plan.run).is_empty():
                raise DrodError(
                    f"{folder.path} has lost its replay buffer. Restore it, or choose another --out."
                )
        return record.plan
    plan = Plan(
        run=new_run_id(),
        classes=stream.classes,
        tasks=stream.tasks,
        budgets=experiment.settings.fleet.budgets,
        ladder=state.server.model.ladder,
    )
    for folder, own in zip(folders.values(), state.clients, strict=True):
        StateStore(folder.path, plan.run).save(START, own)
    FleetRecord(plan=plan).write(out)
    return plan


def _take_back(plan: Plan, state: RunState, folders: dict[str, ClientFolder], out: Path) -> None:
    """The folder is then a simulated run's in every way, and `drod extend` works on it."""
    state.clients = [StateStore(folder.path, plan.run).latest() for folder in folders.values()]
    with CheckpointWriter(out) as checkpoints:
        checkpoints.save(state)
    (out / FLEET_FILE).unlink()
