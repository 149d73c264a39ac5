"""Where a plugin is, and which files make it up."""

import ast
import importlib.util
import sys
from pathlib import Path

from drod._utils.errors import DrodError
from drod._utils.files import as_path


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
