"""Makes a fleet's folders, and adds and revokes its clients."""

import hashlib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from drod._utils.errors import DrodError, suggestion
from drod._utils.files import make_private_folder, private_lock, write_private
from drod.data.names import tidy
from drod.fleet.folders import keys
from drod.fleet.folders.address import Address
from drod.fleet.folders.reading import (
    AUTHORITY_FILE,
    AUTHORITY_KEY_FILE,
    CLIENT_KEY_FILE,
    CLIENTS_FOLDER,
    FLEET_TOML,
    FOLDER_FORMAT,
    MAX_CLIENTS,
    SERVER_FOLDER,
    ClientEntry,
    ClientFolder,
    FleetFile,
    ServerFolder,
)
from drod.runs import CONFIG_FILE
from drod.settings import Settings, to_toml
from drod.settings.config_file import NOT_IN_FLEET_CONFIG, Config, spelled_out

MAX_NAME_LENGTH = 100
_SECURE_KEY = "privacy.secure_aggregation"

_EDITING_LOCK = ".editing"
_EDITING_SECONDS = 10


@contextmanager
def secure_by_default(config: Config | None, given: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The dotted settings `given`, with secure aggregation unless they or the file `config` choose.

    An error which that causes gains the other way out, and its price.
    """
    in_file = {} if config is None or isinstance(config, Settings) else spelled_out(config)
    if _SECURE_KEY in given or _SECURE_KEY in in_file:
        yield dict(given)
        return
    try:
        yield {**given, _SECURE_KEY: True}
    except DrodError as error:
        if _SECURE_KEY not in str(error):
            raise
        raise DrodError(
            f"{error}\nWithout secure aggregation the server sees each client's own weights or sums of "
            "features. Unless privacy.epsilon is set, those can give away single photos. "
            f"To accept that, add --set {_SECURE_KEY}=false."
        ) from error


def check_new_fleet(folder: Path, settings: Settings, address: Address) -> None:
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise DrodError(f"{folder} exists already. Name a new folder, or use drod fleet add.")
    if address.ip and address.ip.is_unspecified:
        raise DrodError(
            f"No client can reach {address}. Give the name or address that they know the server by."
        )
    check_names(list(settings.fleet.members()))


def create_fleet(folder: Path, settings: Settings, address: Address) -> dict[str, Path]:
    """Write a new fleet's folders, and return the path of each client's."""
    _, clients = write_fleet(folder, settings, address)
    return {name: client.path for name, client in clients.items()}


def write_fleet(
    folder: Path, settings: Settings, address: Address
) -> tuple[ServerFolder, dict[str, ClientFolder]]:
    """Write the folders with new keys. Other files in them are kept."""
    server = folder / SERVER_FOLDER
    authority = keys.new_authority()
    config = _config_text(settings)
    for private in (folder, server, folder / CLIENTS_FOLDER):
        make_private_folder(private)
    entries = {}
    clients = {}
    for name, tier in settings.fleet.members().items():
        clients[name] = ClientFolder(folder / CLIENTS_FOLDER / folder_name(name))
        key = _write_client(clients[name].path, config, str(address), authority.public)
        entries[name] = ClientEntry(tier=tier, key=key)
    write_private(server / CONFIG_FILE, config)
    write_private(server / AUTHORITY_FILE, authority.public)
    _write_fleet_file(server, str(address), entries)
    write_private(server / AUTHORITY_KEY_FILE, authority.private)
    return ServerFolder(server), clients


def add_client(server: ServerFolder, name: str, tier: int, out: Path | None) -> Path:
    with private_lock(server.path / _EDITING_LOCK, _EDITING_SECONDS):
        stored = server.fleet_file()
        if name in stored.clients:
            raise DrodError(f"{name} is a client already. To give it a new key, revoke it first.")
        check_names([*stored.clients, name])
        settings = server.settings({"fleet.roster": stored.roster | {name: tier}})
        if out is None:
            out = Path(os.path.normpath(server.path / ".." / CLIENTS_FOLDER / folder_name(name)))
        if os.path.lexists(out):
            raise DrodError(f"{out} exists already. Name a new folder with --out.")
        key = _write_client(out, _config_text(settings), stored.address, server.certificate())
        _write_fleet_file(
            server.path, stored.address, stored.clients | {name: ClientEntry(tier=tier, key=key)}
        )
    return out


def move_client(server: ServerFolder, name: str, tier: int) -> None:
    """Put a client in another tier. It keeps its key and its folder."""
    with private_lock(server.path / _EDITING_LOCK, _EDITING_SECONDS):
        stored = server.fleet_file()
        server.settings({"fleet.roster": stored.roster | {name: tier}})  # refuses a tier that does not exist
        entry = ClientEntry(tier=tier, key=stored.clients[name].key)
        _write_fleet_file(server.path, stored.address, stored.clients | {name: entry})


def revoke_client(server: ServerFolder, name: str) -> None:
    with private_lock(server.path / _EDITING_LOCK, _EDITING_SECONDS):
        stored = server.fleet_file()
        if name not in stored.clients:
            raise DrodError(f"{name} is no client of this fleet. {suggestion(name, stored.clients)}")
        others = {other: client for other, client in stored.clients.items() if other != name}
        _write_fleet_file(server.path, stored.address, others)


def folder_name(name: str) -> str:
    """A client's name, if that is safe as a folder's on any system, or else one that is made from it."""
    safe = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")[:40]
    if safe == name:
        return name
    return f"{safe or 'client'}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def check_names(names: list[str]) -> None:
    if len(names) > MAX_CLIENTS:
        raise DrodError(f"A real fleet can have {MAX_CLIENTS:,} clients, and this has {len(names):,}.")
    seen: dict[str, str] = {}
    for name in names:
        if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == tidy(name)):
            raise DrodError(
                f"{name[:MAX_NAME_LENGTH]!r} cannot name a client. "
                f"Use 1 to {MAX_NAME_LENGTH} printable characters, with no space at either end."
            )
        if (twin := seen.setdefault(name.casefold(), name)) != name:
            raise DrodError(f"The clients {twin} and {name} differ only in letter case. Rename one.")


def _write_client(folder: Path, config: str, address: str, certificate: str) -> str:
    """Write a client's folder with a new key, and return the public key."""
    key = keys.new_client_key()
    make_private_folder(folder)
    write_private(folder / CONFIG_FILE, config)
    write_private(folder / FLEET_TOML, tomli_w.dumps({"format": FOLDER_FORMAT, "address": address}))
    write_private(folder / AUTHORITY_FILE, certificate)
    write_private(folder / CLIENT_KEY_FILE, key.private)
    return key.public


def _write_fleet_file(folder: Path, address: str, clients: Mapping[str, ClientEntry]) -> None:
    stored = FleetFile(address=address, clients=dict(clients))
    write_private(folder / FLEET_TOML, tomli_w.dumps(stored.model_dump(), multiline_strings=True))


def _config_text(settings: Settings) -> str:
    table = tomllib.loads(to_toml(settings))
    for key in NOT_IN_FLEET_CONFIG:
        section, name = key.split(".")
        del table[section][name]
    return tomli_w.dumps(table)
