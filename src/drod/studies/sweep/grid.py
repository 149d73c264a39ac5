"""Parses and validates a grid's TOML file."""

import math
import reprlib
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from drod._utils.errors import DrodError, suggestion
from drod._utils.files import Source, as_path, read_toml, require_format
from drod.settings import PRESETS, Settings
from drod.settings.keys import as_flat, flatten

GRID_FORMAT = 1
GRIDS = {path.stem: path for path in sorted(Path(__file__).with_name("grids").glob("*.toml"))}
MAX_CELLS = 10_000
MAX_ARM_NAME = 60

_TOP_LEVEL = ("format", "base", "seeds", "settings", "axes", "arms")

Changes = dict[str, Any]
"""Settings by their dotted keys."""


@dataclass(frozen=True)
class Grid:
    path: Path
    base: str | Path
    """A preset's name or a file of settings."""
    settings: Changes
    axes: dict[str, list[Changes]]
    """What each value of each axis sets. The seeds, if there are any, are the first axis."""
    arms: dict[str, Changes]

    @property
    def shipped(self) -> bool:
        return self.path in GRIDS.values()


def read_grid(grid: Source) -> Grid:
    path = GRIDS[grid] if isinstance(grid, str) and grid in GRIDS else as_path(grid)
    if not path.exists():
        hint = "" if path.suffix else " " + suggestion(str(grid), GRIDS)
        raise DrodError(f"{grid} is neither a shipped grid nor a file.{hint}")
    table = read_toml(path)
    require_format(path, table.get("format", GRID_FORMAT), GRID_FORMAT)
    try:
        return _parse(path, table)
    except DrodError as error:
        raise DrodError(f"{path}: {error}") from error


def _parse(path: Path, table: dict[str, Any]) -> Grid:
    for key in table:
        if key not in _TOP_LEVEL:
            raise DrodError(f"a grid has no {key}. {_where_it_belongs(key)}")
    settings = _changes(table.get("settings", {}), "settings")
    axes = _seeds(table.get("seeds"))
    for key, values in _changes(table.get("axes", {}), "axes").items():
        if key in axes:
            raise DrodError("the seeds are given twice, as seeds and under [axes]. Keep one.")
        axes[key] = _axis(key, values)
    arms = _arms(table.get("arms", {}))
    if not (axes or arms):
        raise DrodError("nothing varies. Add seeds = [0, 1, 2], an [axes] table, or [arms.NAME] tables.")
    if (count := math.prod(map(len, axes.values())) * max(1, len(arms))) > MAX_CELLS:
        raise DrodError(f"the grid has {count:,} cells, and the limit is {MAX_CELLS:,}. Split it up.")
    _refuse_overlaps(settings, axes, arms)
    return Grid(path, _base(path, table.get("base", "paper")), settings, axes, arms)


def _where_it_belongs(key: str) -> str:
    if key == "preset":
        return "Did you mean base?"
    if key != "seed" and key.partition(".")[0] in Settings.model_fields:
        return "Put a setting under [settings], or a list of its values under [axes]."
    return suggestion(key, _TOP_LEVEL)


def _base(path: Path, base: Any) -> str | Path:
    if not isinstance(base, str):
        raise DrodError('base names a preset or a file, as in base = "demo". Changes go under [settings].')
    if base in PRESETS:
        return base
    if not (file := path.parent / as_path(base)).is_file():
        hint = "A path starts from the grid's folder." if file.suffix else suggestion(base, PRESETS)
        raise DrodError(f"the base {base} is neither a preset nor a file. {hint}")
    return file


def _changes(table: Any, name: str) -> Changes:
    if not isinstance(table, dict):
        raise DrodError(f"{name} should be a table of settings, under the heading [{name}].")
    changes = flatten(table)
    # TOML puts every line that follows a heading into that heading's table.
    if misplaced := [key for key in ("base", "seeds") if key in changes]:
        raise DrodError(f"{misplaced[0]} is inside [{name}]. Move it above the first heading.")
    return changes


def _seeds(seeds: Any) -> dict[str, list[Changes]]:
    if seeds is None:
        return {}
    if not (isinstance(seeds, list) and seeds and all(type(seed) is int for seed in seeds)):
        raise DrodError(f"seeds should list whole numbers, such as [0, 1, 2], not {reprlib.repr(seeds)}.")
    if len(set(seeds)) < len(seeds):
        raise DrodError("seeds lists a seed twice, which would repeat a run exactly. Remove one.")
    return {"seed": _axis("seed", seeds)}


def _axis(key: str, values: Any) -> list[Changes]:
    if not (isinstance(values, list) and values):
        raise DrodError(
            f"the axis {key} should be a list of values in square brackets, not {reprlib.repr(values)}. "
            "A setting with one value goes under [settings]."
        )
    if isinstance(as_flat(Settings()).get(key), list) and not all(isinstance(one, list) for one in values):
        raise DrodError(f"{key} takes a list, so its axis should be a list of lists: [[...], [...]].")
    return [flatten({key: value}) for value in values]


def _arms(arms: Any) -> dict[str, Changes]:
    if not (isinstance(arms, dict) and all(isinstance(arm, dict) for arm in arms.values())):
        raise DrodError("each arm needs a heading with its name, such as [arms.mine], above its settings.")
    for name in arms:
        if not (name.strip() and len(name) <= MAX_ARM_NAME):
            raise DrodError(f"an arm's name takes 1 to {MAX_ARM_NAME} characters, not {reprlib.repr(name)}.")
    return {name: _changes(arm, f"arms.{name}") for name, arm in arms.items()}


def _refuse_overlaps(settings: Changes, axes: dict[str, list[Changes]], arms: dict[str, Changes]) -> None:
    """Raise if a key is set by an axis and also elsewhere, since one value would be silently dropped."""
    swept = {f"the axis {key}": set().union(*values) for key, values in axes.items()}
    fixed = {"[settings]": set(settings), **{f"the arm {name}": set(arm) for name, arm in arms.items()}}
    pairs = [*combinations(swept, 2), *((axis, other) for axis in swept for other in fixed)]
    keys = swept | fixed
    for first, second in pairs:
        if shared := keys[first] & keys[second]:
            raise DrodError(f"{min(shared)} is set by both {first} and {second}. Remove it from one.")
