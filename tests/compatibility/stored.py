"""The folders in `released/*.zip`: their settings, and how to carry each on."""

import shutil
import socket
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import tomli_w
from compatibility.numerics import GENTLE, GEOMETRY, METHOD, SCHEME
from compatibility.support import RELEASED, TINY
from safetensors.numpy import load_file

import drod
import drod.fleet

SMALL = TINY | GENTLE | {"model.width": 2, "train.rounds": 2, "train.batch": 16}
"""Each client takes one step in a round. A stopped run has done three of its four rounds."""

# Between them, these hold every kind of state that a checkpoint can.
STOPPED = {
    "plus-derpp": {"method.recipe": "plus", METHOD: "derpp"},
    "fedrolex-ewc": {SCHEME: "fedrolex", METHOD: "ewc", "options.ewc.images": 3},
    "bic-depth": {METHOD: "bic", GEOMETRY: "depth"},
}
ROSTER = {"hall": 0, "shed": 1}
CHECKPOINT = "checkpoint/state.safetensors"


def unpack(name):
    """Into the working folder, since a run's files name its data by a relative path."""
    shutil.unpack_archive(RELEASED / f"{name}.zip")


def totals(run):
    """The sums in a frozen run's checkpoint."""
    arrays = load_file(Path(run, CHECKPOINT))
    return {name: array for name, array in arrays.items() if name.startswith("totals/")}


def photos_counted(run):
    return sum(array.sum() for name, array in totals(run).items() if name.endswith("counts"))


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def give_keys(fleet):
    """The samples hold no private key. Take new keys and a free port from a twin, and keep all the rest."""
    twin, address = Path("twin"), free_address()
    clients = tomllib.loads((fleet / "server" / "fleet.toml").read_text("utf-8"))["clients"]
    roster = {name: client["tier"] for name, client in clients.items()}
    settings = drod.load_settings(fleet / "server" / "config.toml", {"fleet.roster": roster})
    privacy = {"privacy.secure_aggregation": settings.privacy.secure_aggregation}
    drod.fleet.init(twin, settings, address=address, clients=roster, overrides=privacy)
    for path in [*twin.rglob("*.key"), *twin.rglob("*.crt")]:
        shutil.copy(path, fleet / path.relative_to(twin))
    enrolled = tomllib.loads((twin / "server" / "fleet.toml").read_text("utf-8"))["clients"]
    for path in fleet.rglob("fleet.toml"):
        listing = tomllib.loads(path.read_text("utf-8")) | {"address": address}
        for name, client in listing.get("clients", {}).items():
            client["key"] = enrolled[name]["key"]
        path.write_text(tomli_w.dumps(listing), "utf-8")


@contextmanager
def clients_running(fleet, data):
    """Each client as a process, with the images in `DATA-NAME.npz`."""
    start = [sys.executable, "-m", "drod", "fleet", "client"]
    processes = [
        subprocess.Popen([*start, fleet / "clients" / name, "--data", f"{data}-{name}.npz"])
        for name in ROSTER
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def serve(fleet, data, **arguments):
    """Run the server and its clients to the end."""
    with clients_running(fleet, data) as clients:
        results = drod.fleet.server(fleet / "server", quorum=1, **arguments)
        assert [client.wait(timeout=300) for client in clients] == [0, 0]
    return results
