"""The `drod fleet` commands as functions. Heavy imports come late, so that a mistake is reported at once."""

import importlib.metadata
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.files import Source, as_path
from drod.api import default_folder, resolve_settings
from drod.fleet.folders.address import Address
from drod.fleet.server_app.dispatcher import WaitPolicy
from drod.results.schema import Results
from drod.settings import Config
from drod.settings.learners import data_as_used

_FLOWER = "1.42"


def init(
    folder: Source,
    config: Config | None = None,
    *,
    address: str = "127.0.0.1:9443",
    clients: Mapping[str, int] | None = None,
    data: Source | None = None,
    overrides: Mapping[str, Any] | None = None,
    display: Display | None = None,
) -> dict[str, Path]:
    """Write `folder/server` and a folder for each client, and return the latter by name.

    `address` is where the clients reach the server. `clients` gives each name a tier; without it, the
    settings say who the clients are. Without `config`, settings are chosen to suit the sample in `data`.
    """
    _require_flower()
    where, roster = Address.parse(address), {"fleet.roster": dict(clients)} if clients else {}
    given = {**(overrides or {}), **roster}
    settings = resolve_settings(config, data, given, display or Display(), has_data=data is not None)

    from drod.fleet.folders.writing import create_fleet
    from drod.runs.learner import learner_for

    return create_fleet(as_path(folder), learner_for(settings).resolve(settings)[0], where)


def add(server: Source, name: str, *, tier: int, out: Source | None = None) -> Path:
    """Give a new client a key and a folder, and return that. By default it lies beside the other clients'."""
    _require_flower()
    from drod.fleet.folders.reading import ServerFolder
    from drod.fleet.folders.writing import add_client

    return add_client(ServerFolder.find(as_path(server)), name, tier, None if out is None else as_path(out))


def revoke(server: Source, name: str) -> None:
    """Refuse a client's key from now on. A server that is running heeds this too."""
    _require_flower()
    from drod.fleet.folders.reading import ServerFolder
    from drod.fleet.folders.writing import revoke_client

    revoke_client(ServerFolder.find(as_path(server)), name)


def server(
    folder: Source,
    *,
    out: Source | None = None,
    data: Source | None = None,
    extend: Source | None = None,
    deadline: float = WaitPolicy.deadline,
    quorum: float = WaitPolicy.quorum,
    listen: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    display: Display | None = None,
) -> Results:
    """Run the rounds with the clients of the server's `folder`, or resume the run in `out`.

    `data` is a test set; without one, the clients score. `extend` is a finished run to go on from.
    `deadline` is in seconds, and `quorum` a share of the clients.
    """
    _require_flower()
    policy, listener = WaitPolicy(deadline, quorum), None if listen is None else Address.parse(listen)
    if extend is not None and out is None:
        raise DrodError("An extension is a new run, so --extend needs --out.")

    from drod.fleet.flower.proxy import find_proxy, public_link
    from drod.fleet.folders.reading import ServerFolder
    from drod.fleet.server_app.settings import server_settings
    from drod.fleet.server_app.source import run_server

    home, shown = ServerFolder.find(as_path(folder)), display or Display()
    run = home.path / "run" if out is None else as_path(out)
    source, earlier = None if data is None else os.fspath(data), None if extend is None else as_path(extend)
    settings = server_settings(home, run, source, earlier, overrides or {})
    bound = listener or home.address().listener()
    find_proxy()
    with home.locked():
        return run_server(settings, run, policy, lambda: public_link(home, bound, shown), shown)


def client(
    folder: Source,
    *,
    data: Source,
    overrides: Mapping[str, Any] | None = None,
    display: Display | None = None,
) -> None:
    """Take part with the images in `data` until the run ends. `folder` then holds the client's final tier."""
    _require_flower()
    from drod.fleet.client_app.data import OwnDataset
    from drod.fleet.client_app.start import run_client
    from drod.fleet.folders.reading import ClientFolder

    home, shown = ClientFolder.find(as_path(folder)), display or Display()
    settings = home.settings({**(overrides or {}), "data.source": data})
    run_client(home, settings, lambda: OwnDataset(data_as_used(settings), shown), shown)


def local(
    config: Config | None = None,
    *,
    data: Source | None = None,
    out: Source | None = None,
    overrides: Mapping[str, Any] | None = None,
    display: Display | None = None,
) -> Results:
    """`drod.run`, with a process for each client and Flower between them, all on loopback."""
    _require_flower()
    display = display or Display()
    settings = resolve_settings(config, data, overrides, display)
    folder = default_folder(config, settings) if out is None else as_path(out)
    if out is None:  # or a finished simulation of the same settings would be taken for this run
        folder = folder.with_name(f"{folder.name}-fleet")

    from drod.fleet.loopback.run import run_local

    results = run_local(settings, folder, display)
    display.note(f"The model, the results and report.html are in {folder}.")
    return results


def _require_flower() -> None:
    try:
        found = importlib.metadata.version("flwr")
    except importlib.metadata.PackageNotFoundError:
        found = ""
    if not found.startswith(f"{_FLOWER}."):
        raise DrodError(
            f"A fleet needs Flower {_FLOWER}, and {found or 'none'} is installed. "
            "Install drod's extra flower: pip install '.[flower]' in drod's folder."
        )
