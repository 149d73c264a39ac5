"""Imports plugins, again when they change, and keeps apart those whose modules share a name."""

import ast
import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Collection
from pathlib import Path

from drod._utils.errors import DrodError
from drod._utils.files import as_path

stand_ins: dict[str, str] = {}
"""Local copies of plugins whose paths, as the settings give them, exist only on another machine."""

_digests: dict[Path, str] = {}
"""Of the plugins whose classes are the ones registered now."""
_sources: dict[Path, list[Path]] = {}
_owners: dict[str, Path | None] = {}
"""The plugin that last registered each method's name."""
_importing: Path | None = None
_added_folders: set[str] = set()


def load_plugin(plugin: str) -> str:
    """Import a `.py` file or a module by name, again if it has changed. Returns a hash of its source."""
    try:
        path = locate(stand_ins.get(plugin, plugin))
        sources = plugin_sources(path if plugin.endswith(".py") else package_of(path))
        digest = hashlib.sha256(b"\0".join(source.read_bytes() for source in sources)).hexdigest()[:16]
        if _digests.get(path) != digest:
            _import(plugin, path, sources)
            _digests[path] = digest
    except DrodError:
        raise
    except Exception as error:
        line = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if isinstance(error, SyntaxError) else f" ({Path(line.filename).name}, line {line.lineno})"
        raise DrodError(
            f"The plugin {plugin} failed to load: {type(error).__name__}: {error}{place}."
        ) from error
    return digest


def note_registered(name: str) -> None:
    """Two plugins may use one name, as versions of a method do. The one displaced must be imported again."""
    if (earlier := _owners.get(name)) and earlier != _importing:
        _digests.pop(earlier, None)
    _owners[name] = _importing


def is_from_plugin(name: str) -> bool:
    return _owners.get(name) is not None


def is_idle(plugin: str, names_in_use: Collection[str]) -> bool:
    """Whether a loaded plugin offers methods, and none is in use. One that offers none may do anything."""
    path = locate(stand_ins.get(plugin, plugin))
    offered = {name for name, owner in _owners.items() if owner == path}
    return bool(offered) and offered.isdisjoint(names_in_use)


def _import(plugin: str, path: Path, sources: list[Path]) -> None:
    global _importing
    names = _names_beside(path, sources)
    for other in list(_sources):
        # Python keeps one module for each name, and would hand this plugin the other's helper.
        if other == path or (other.parent != path.parent and names & _names_beside(other, _sources[other])):
            _forget(other)
    importlib.invalidate_caches()
    _sources[path], _importing = sources, path
    try:
        if plugin.endswith(".py"):
            _run_file(path)
        else:
            importlib.import_module(plugin)
    finally:
        _importing = None


def _names_beside(path: Path, sources: list[Path]) -> set[str]:
    return {
        source.relative_to(path.parent).parts[0].removesuffix(".py") for source in sources if source != path
    }


def _forget(path: Path) -> None:
    _digests.pop(path, None)
    files = {str(source) for source in _sources.pop(path)}
    for name, module in list(sys.modules.items()):
        # Asking a lazy module for an attribute would import it.
        if getattr(module, "__dict__", {}).get("__file__") in files:
            del sys.modules[name]


def _run_file(path: Path) -> None:
    folder = str(path.parent)
    if folder not in sys.path:
        _added_folders.add(folder)
        sys.path.append(folder)
    # The folder comes after installed packages, and before those of other plugins.
    sys.path.sort(key=lambda entry: entry in _added_folders and entry != folder)
    spec = importlib.util.spec_from_file_location(f"drod_plugin_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def plugin_sources(path: Path) -> list[Path]:
    """A plugin's file, with the rest of its package or the files beside it that it imports."""
    if path.name == "__init__.py":
        return sorted(path.parent.rglob("*.py"))
    sources = [path]
    for source in sources:
        for module in _imported_modules(source):
            beside = [path.with_name(f"{module}.py"), *sorted(path.with_name(module).rglob("*.py"))]
            sources += [file for file in beside if file.is_file() and file not in sources]
    return sources


def package_of(module: Path) -> Path:
    return package if (package := module.with_name("__init__.py")).is_file() else module


def _imported_modules(source: Path) -> list[str]:
    names = []
    for node in ast.walk(ast.parse(source.read_bytes(), source.name)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.append(node.module)
    # A checkout of drod itself may lie beside a plugin, and is no part of it.
    return sorted({name.partition(".")[0] for name in names} - {"drod"})


def locate(plugin: str) -> Path:
    if plugin.endswith(".py"):
        if not (path := as_path(plugin).resolve()).is_file():
            raise DrodError(f"plugins names {plugin}, but there is no such file.")
        return path
    if "" not in sys.path:
        sys.path.append("")  # as under `python -m`; a console script leaves the working folder out
    spec = importlib.util.find_spec(plugin) if all(map(str.isidentifier, plugin.split("."))) else None
    if spec is None or spec.origin is None:
        raise DrodError(f"plugins names {plugin}, which is neither a .py file nor an installed module.")
    return Path(spec.origin).resolve()
