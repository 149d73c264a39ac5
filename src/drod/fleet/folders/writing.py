"""Makes a fleet's folders, and adds and revokes its clients."""

import hashlib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path

import tomli_w

from drod._utils.errors import DrodError, suggestion
from drod.data.names import tidy
from drod.fleet.folders import keys
from drod.fleet.folders.address import Address
from drod.fleet.folders.private import make_private_folder, private_lock, write_private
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

MAX_NAME_LENGTH = 100

# These come from `fleet.toml`, or from each machine's own command.
_NOT_IN_CONFIG = {"data": ("source", "extends", "partition", "alpha"), "fleet": ("clients", "roster")}
_EDITING_LOCK, _EDITING_SECONDS = ".editing", 10


def create_fleet(folder: Path, settings: Settings, address: Address) -> dict[str, Path]:
    """Write a new fleet's folders, and return the path of each client's."""
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise DrodError(f"{folder} exists already. Name a new folder, or use drod fleet add.")
    if address.ip and address.ip.is_unspecified:
        raise DrodError(
            f"No client can reach {address}. Give the name or address that they know the server by."
        )
    check_names(list(settings.fleet.members()))
    _, clients = write_fleet(folder, settings, address)
    return {name: client.path for name, client in clients.items()}


def write_fleet(
    folder: Path, settings: Settings, address: Address
) -> tuple[ServerFolder, dict[str, ClientFolder]]:
    """Write the folders with new keys. Other files in them are kept."""
    server, authority, config = folder / SERVER_FOLDER, keys.new_authority(), _config_text(settings)
    for private in (folder, server, folder / CLIENTS_FOLDER):
        make_private_folder(private)
    entries, clients = {}, {}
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
    """Returns the public key."""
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
    for section, names in _NOT_IN_CONFIG.items():
        for name in names:
            del table[section][name]
    return tomli_w.dumps(table)
