import ast
import re
from pathlib import Path

import drod

SOURCE = Path(drod.__file__).parent
PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"
ROWS = [
    re.findall(r"`(\w+)`", row)
    for row in re.findall(r"^\| ((?:`\w+` )+)\|", PAGE.read_text("utf-8"), re.MULTILINE)
]
LAYER = {module: layer for layer, row in enumerate(ROWS) for module in row}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def sources():
    for path in SOURCE.rglob("*.py"):
        if not (module := path.relative_to(SOURCE).parts[0].removesuffix(".py")).startswith("__"):
            yield module, path


def test_the_architecture_page_lists_every_module():
    assert {module for module, _ in sources()} == set(LAYER)


def test_modules_import_only_from_earlier_layers():
    upwards = {
        (module, target)
        for module, path in sources()
        for name in imported_by(path)
        if name.startswith("drod.") and (target := name.split(".")[1]) != module
        if LAYER.get(target, len(ROWS)) >= LAYER[module]
    }
    assert not upwards


def test_every_public_name_exists():
    assert all(getattr(drod, name) for name in drod.__all__)
    assert not set(drod.__all__) & set(LAYER)
