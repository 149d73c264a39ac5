"""The `drod fleet` commands as functions. Heavy imports come late, so that a mistake is reported at once."""

import importlib.metadata
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.extras import require_extra
from drod._utils.files import Source, as_path
from drod.api import default_folder, resolve_settings
from drod.fleet.folders.address import LOOPBACK, Address
from drod.fleet.server_app.waiting import WaitPolicy
from drod.fleet.service import commands
from drod.fleet.service.policy import UpdatePolicy
from drod.fleet.service.record import ServiceFolder
from drod.results.schema import Results
from drod.settings import Config
from drod.settings.keys import flatten
from drod.settings.learners import ENCODERS_KEY
from drod.settings.privacy_checks import check_groups
from drod.settings.scenarios import check_real_fleet

if TYPE_CHECKING:
    from drod.fleet.folders.reading import ServerFolder
    from drod.fleet.link import Link
    from drod.fleet.service.status import Status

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
    Secure aggregation is on, unless `overrides` or the file `config` turns it off.
    """
    _require_flower()
    where = Address.parse(address)
    given = flatten(overrides or {}) | ({"fleet.roster": dict(clients)} if clients else {})
    if config is None and data is None and not given.get(ENCODERS_KEY):
        raise DrodError(
            "A fleet's settings must suit its photos. Name the preset frozen, or another preset or a TOML "
            "file, or give a sample of the photos with --data."
        )
    from drod.fleet.folders.writing import check_new_fleet, create_fleet, secure_by_default
    from drod.learners import learner_for
    from drod.nn.pretrained.source import fetch

    with secure_by_default(config, given) as chosen:
        settings = resolve_settings(config, data, chosen, display or Display(), has_data=data is not None)
        check_real_fleet(settings)
        check_new_fleet(as_path(folder), settings, where)
        settings = learner_for(settings).resolve(settings)[0]
        if chosen != given:  # whoever asks for it may yet add the clients that it needs
            check_groups(settings)
    if settings.model.pretrained:  # so that missing weights are reported before any folder is written
        fetch(settings.model, display or Display())
    return create_fleet(as_path(folder), settings, where)


def add(server: Source, name: str, *, tier: int, out: Source | None = None) -> Path | None:
    """Give a new client a key and a folder, and return that. By default it lies beside the other clients'.

    A client that is in another tier moves to `tier`. It keeps its folder, and None is returned.
    """
    _require_flower()
    from drod.fleet.folders.reading import ServerFolder
    from drod.fleet.folders.writing import add_client, move_client

    home = ServerFolder.find(as_path(server))
    if out is None and home.fleet_file().roster.get(name, tier) != tier:
        move_client(home, name, tier)
        return None
    return add_client(home, name, tier, None if out is None else as_path(out))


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
    margin: float = UpdatePolicy.margin,
    overrides: Mapping[str, Any] | None = None,
    display: Display | None = None,
) -> Results:
    """Run the rounds with the clients of the server's `folder`, or resume the run in `out`.

    `data` is a test set; without one, the clients score. `extend` is a finished run to go on from.
    `deadline` is in seconds, and `quorum` a share of the clients. No client gets an extension in which a tier
    has clearly lost more than `margin` points.
    """
    _require_flower()
    policy = WaitPolicy(deadline, quorum)
    margin = UpdatePolicy(margin=margin).margin
    listener = None if listen is None else Address.parse(listen)
    if extend is not None and out is None:
        raise DrodError("An extension is a new run, so --extend needs --out.")

    from drod.fleet.folders.reading import ServerFolder
    from drod.fleet.server_app.settings import server_settings
    from drod.fleet.server_app.single_run import run_server

    home = ServerFolder.find(as_path(folder))
    shown = display or Display()
    run = home.path / "run" if out is None else as_path(out)
    source = None if data is None else os.fspath(data)
    earlier = None if extend is None else as_path(extend)
    settings = server_settings(home, run, source, earlier, overrides or {})
    with _serving(home, listener, shown) as link:
        return run_server(settings, run, policy, link, shown, margin)


def client(
    folder: Source,
    *,
    data: Source,
    overrides: Mapping[str, Any] | None = None,
    display: Display | None = None,
) -> None:
    """Take part with the images in `data` until the run ends. `folder` then holds the client's final tier."""
    _require_flower()
    from drod.fleet.client_app.start import serve, single_run_app
    from drod.fleet.folders.reading import ClientFolder

    home = ClientFolder.find(as_path(folder))
    shown = display or Display()
    settings = home.settings({**(overrides or {}), "data.source": data})
    serve(home, single_run_app(home.path, settings, shown), shown)


def watch_server(
    folder: Source,
    *,
    out: Source | None = None,
    data: Source | None = None,
    extend: Source | None = None,
    deadline: float = WaitPolicy.deadline,
    quorum: float = WaitPolicy.quorum,
    listen: str | None = None,
    min_photos: int = UpdatePolicy.min_photos,
    max_wait: float = UpdatePolicy.max_wait,
    margin: float = UpdatePolicy.margin,
    keep: int = UpdatePolicy.keep,
    status: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    display: Display | None = None,
) -> NoReturn:
    """As `server`, but until it is stopped: it learns photos as they come, and keeps versions in `out`.

    An update starts once `min_photos` wait, or one has waited `max_wait` seconds. A tier may lose `margin`
    points, and `keep` versions stay on disk. `status` is the `HOST:PORT` or `PORT` of the status page.
    """
    _require_flower()
    policies = WaitPolicy(deadline, quorum), UpdatePolicy(min_photos, max_wait, margin, keep)
    listener = None if listen is None else Address.parse(listen)
    page = _status_address(status)

    from drod.fleet.folders.reading import ServerFolder
    from drod.fleet.service.start import watching_server

    home = ServerFolder.find(as_path(folder))
    shown = display or Display()
    service = home.path / "service" if out is None else as_path(out)
    source = None if data is None else os.fspath(data)
    earlier = None if extend is None else as_path(extend)
    with (
        _serving(home, listener, shown) as link,
        watching_server(
            home, service, source, earlier, overrides or {}, policies, page, link, shown
        ) as running,
    ):
        running.run()


def watch_client(
    folder: Source,
    *,
    data: Source,
    publish: Source | None = None,
    overrides: Mapping[str, Any] | None = None,
    display: Display | None = None,
) -> None:
    """Until it is stopped, bring the photos that appear in `data`, and keep `folder/model.onnx` current.

    The folder `publish` gets a copy of each version, which all users of this machine can read.
    """
    _require_flower()
    from drod.fleet.client_app.start import serve, watching_app
    from drod.fleet.folders.reading import ClientFolder

    home = ClientFolder.find(as_path(folder))
    shown = display or Display()
    settings = home.settings({**(overrides or {}), "data.source": data})
    published = None if publish is None else as_path(publish)
    serve(home, watching_app(home.path, settings, shown, published=published), shown)


def status(folder: Source) -> "Status":
    """The versions, devices and batches of a server that watches. `folder` is its own, or its `out`."""
    _require_flower()
    from drod.fleet.service.status import read_status

    return read_status(ServiceFolder.find(as_path(folder)))


def rollback(folder: Source, version: int | None = None) -> int:
    """Put an earlier version in service, by default the last, and return its number."""
    return commands.roll_back(ServiceFolder.find(as_path(folder)), version)


def retry(folder: Source, *batches: int, force: bool = False) -> None:
    """Try again what is uncorrected in held or set-aside batches. With `force`, whatever the gate says."""
    commands.retry(ServiceFolder.find(as_path(folder)), batches, force)


def discard(folder: Source, *batches: int) -> None:
    """Give up on held or set-aside batches. Their photos are learnt only if they move to another class."""
    commands.discard(ServiceFolder.find(as_path(folder)), batches)


def remove(folder: Source, *batches: int, sites: Sequence[str] = ()) -> list[int]:
    """Have learnt batches, and all those of `sites`, taken out of a frozen model. Returns their numbers."""
    return commands.remove(ServiceFolder.find(as_path(folder)), batches, sites)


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
    settings = resolve_settings(config, data, overrides, display, None if out is None else as_path(out))
    # Without the suffix, a finished simulation of the same settings would be taken for this run.
    folder = default_folder(config, settings, "-fleet") if out is None else as_path(out)

    from drod.fleet.loopback.run import run_local

    results = run_local(settings, folder, display)
    display.note(f"The model, the results and report.html are in {folder}.")
    return results


@contextmanager
def _serving(
    home: "ServerFolder", listener: Address | None, display: Display
) -> Iterator[Callable[[], AbstractContextManager["Link"]]]:
    """Hold the server's folder, and yield what opens its link to the clients."""
    from drod.fleet.flower.programs import find_proxy
    from drod.fleet.flower.server_end import public_link

    bound = listener or home.address().listener()
    find_proxy()
    with home.locked():
        yield partial(public_link, home, bound, display)


def _status_address(text: str | None) -> Address | None:
    """A port alone is on loopback."""
    if text is None:
        return None
    port = text.strip().removeprefix(":")
    return Address.parse(f"{LOOPBACK}:{port}" if port.isdecimal() else text)


def _require_flower() -> None:
    require_extra("flower", "A fleet")
    if not (found := importlib.metadata.version("flwr")).startswith(f"{_FLOWER}."):
        raise DrodError(
            f"A fleet needs Flower {_FLOWER}, and {found} is installed. Run pip install 'flwr=={_FLOWER}.*'."
        )
