"""Runs one cell on a cluster node that shares no disk with the sweep, sending its files both ways."""

import hashlib
import importlib.util
import json
import os
import shutil
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.files import as_path, replacing
from drod._utils.machine import cache_folder
from drod.results.schema import RESULTS_FILE
from drod.settings import Settings
from drod.studies.sweep.cells import Cell
from drod.studies.sweep.worker import Failure, attempt

Files = dict[str, bytes]
"""Contents by relative path."""


@dataclass(frozen=True)
class RemoteCell:
    name: str
    """A hash of the cell's origin and plugins, so that a node can resume a cell that it started."""
    settings: str
    drod_version: str
    working_folder: str
    plugin_digests: dict[str, str]
    plugin_files: dict[str, Files]
    existing_files: Files
    """The cell's folder, if an earlier run left one."""


def pack_cell(cell: Cell, settings: Settings) -> RemoteCell:
    origin = json.dumps([socket.gethostname(), str(cell.folder.resolve()), cell.plugin_digests])
    return RemoteCell(
        name=hashlib.sha256(origin.encode()).hexdigest()[:16],
        settings=settings.model_dump_json(),
        drod_version=version("drod"),
        working_folder=str(Path.cwd()),
        plugin_digests=cell.plugin_digests,
        plugin_files={plugin: _plugin_files(plugin) for plugin in settings.plugins},
        existing_files=_read_folder(cell.folder),
    )


def run_remote_cell(remote: RemoteCell) -> Files | Failure:
    """Run the cell and return its files. Needs its own process, since it changes the cwd and `sys.path`."""
    if (installed := version("drod")) != remote.drod_version:
        return Failure(
            f"A node has drod {installed}. Install {remote.drod_version} there, as on this machine."
        )
    scratch = cache_folder().resolve() / "cells" / remote.name
    with suppress(OSError):
        os.chdir(remote.working_folder)  # a relative data.source then means what it meant to the user
    try:
        _install_plugins(remote, scratch / "plugins")
        if not (scratch / "run").exists():
            write_folder(remote.existing_files, scratch / "run")
        failure = attempt(Settings.model_validate_json(remote.settings), scratch / "run", Display())
    except DrodError as error:
        failure = Failure(str(error))
    files = {} if failure else _read_folder(scratch / "run")
    shutil.rmtree(scratch, ignore_errors=True)
    return failure._replace(reason=f"On {socket.gethostname()}: {failure.reason}") if failure else files


def write_folder(files: Mapping[str, bytes], folder: Path) -> None:
    """Write `files` under `folder`, config first and results last, so that an interrupted copy can resume."""
    for name in sorted(files, key=lambda name: (name != "config.toml", name == RESULTS_FILE)):
        with replacing(folder / name) as partial:
            partial.write_bytes(files[name])


def _read_folder(folder: Path) -> Files:
    """The files under `folder`, except hidden ones: the lock and partial writes."""
    return _read([path for path in folder.rglob("[!.]*") if path.is_file()], folder)


def _read(paths: list[Path], root: Path) -> Files:
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def _plugin_files(plugin: str) -> Files:
    """A plugin's sources, relative to the folder that they are imported from. A file plugin's is first."""
    from drod.methods.plugins import plugin_sources

    if plugin.endswith(".py"):
        path = as_path(plugin).resolve()
        return _read([path, *plugin_sources(path)], path.parent)
    spec = importlib.util.find_spec(plugin.partition(".")[0])
    assert spec is not None
    if not spec.submodule_search_locations:
        return _plugin_files(str(spec.origin))
    files: Files = {}
    for package in map(Path, spec.submodule_search_locations):
        files |= _read(sorted(package.rglob("*.py")), package.parent)
    return files


def _install_plugins(remote: RemoteCell, folder: Path) -> None:
    from drod.methods.plugins import load_plugin, stand_ins

    for index, (plugin, files) in enumerate(remote.plugin_files.items()):
        write_folder(files, home := folder / str(index))
        if plugin.endswith(".py"):
            stand_ins[plugin] = str(home / next(iter(files)))
        else:
            sys.path.append(str(home))  # last, since an installed package may hold more than its sources
        digest = load_plugin(plugin)
        if remote.plugin_digests.get(plugin, digest) != digest:
            raise DrodError(f"The plugin {plugin} is not the one that the sweep began with. Update it there.")
