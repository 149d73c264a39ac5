"""Imports the modules and files that register users' own methods."""

import ast
import hashlib
import importlib.util
import sys
import traceback
from pathlib import Path

from drod.errors import DrodError

stand_ins: dict[str, str] = {}
"""Local copies of plugins whose paths, as the settings give them, exist only on another machine."""

_loaded: dict[Path, str] = {}


def load_plugin(plugin: str) -> str:
    """Import a `.py` file or a module by name, again if it has changed. Returns a hash of its source."""
    try:
        path = _locate(stand_ins.get(plugin, plugin))
        sources = plugin_sources(path)
        digest = hashlib.sha256(b"\0".join(source.read_bytes() for source in sources)).hexdigest()[:16]
        if _loaded.get(path) != digest:
            _import(plugin, path, sources)
            _loaded[path] = digest
    except DrodError:
        raise
    except Exception as error:
        line = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if isinstance(error, SyntaxError) else f" ({Path(line.filename).name}, line {line.lineno})"
        raise DrodError(
            f"The plugin {plugin} failed to load: {type(error).__name__}: {error}{place}."
        ) from error
    return digest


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


def _imported_modules(source: Path) -> list[str]:
    names = []
    for node in ast.walk(ast.parse(source.read_bytes(), source.name)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.append(node.module)
    # A checkout of drod itself may lie beside a plugin, and is no part of it.
    return sorted({name.partition(".")[0] for name in names} - {"drod"})


def _locate(plugin: str) -> Path:
    if plugin.endswith(".py"):
        if not (path := Path(plugin).expanduser().resolve()).is_file():
            raise DrodError(f"plugins names {plugin}, but there is no such file.")
        return path
    if "" not in sys.path:
        sys.path.append("")  # as under `python -m`; a console script leaves the working folder out
    spec = importlib.util.find_spec(plugin) if all(map(str.isidentifier, plugin.split("."))) else None
    if spec is None or spec.origin is None:
        raise DrodError(f"plugins names {plugin}, which is neither a .py file nor an installed module.")
    return Path(spec.origin).resolve()


def _import(plugin: str, path: Path, sources: list[Path]) -> None:
    if path in _loaded:
        stale = {str(source) for source in sources}
        for name, module in list(sys.modules.items()):
            if vars(module).get("__file__") in stale:
                del sys.modules[name]
    importlib.invalidate_caches()
    if not plugin.endswith(".py"):
        importlib.import_module(plugin)
        return
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"drod_plugin_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
