"""Finds the runs under some folders, including unfinished ones that a sweep's manifest lists."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from drod._utils.errors import DrodError
from drod.results.labels import shortened
from drod.results.schema import RESULTS_FILE, Results, read_results
from drod.settings import Settings, load_settings
from drod.studies.manifest import MANIFEST_SUFFIX, ExpectedCell, failure_file, read_manifest

_LONGEST_REASON = 200


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: Settings
    arm: str
    """The name that a user's grid gave it, if any."""
    results: Results | None
    state: str = ""
    """Why there are no results."""


def find_runs(paths: Sequence[Path], warnings: list[str]) -> list[Run]:
    """Each run once: the cells of sweeps in their grids' order, then the other runs by path."""
    found = [one for path in paths for one in _search(path)]
    candidates: dict[str, tuple[Path, ExpectedCell | None]] = {}
    for manifest in filter(Path.is_file, found):
        for cell in read_manifest(manifest).cells:
            folder = manifest.parent / cell.folder
            _, earlier = candidates.setdefault(real := os.path.realpath(folder), (folder, cell))
            if cell.arm and earlier and not earlier.arm:
                candidates[real] = (folder, cell)
    for folder in filter(Path.is_dir, found):
        candidates.setdefault(os.path.realpath(folder), (folder, None))

    faults: list[str] = []
    runs = [run for folder, cell in candidates.values() if (run := _read(folder, cell, faults))]
    if not any(run.results for run in runs):
        hint = "Let one end first." if runs else "Name the --out of drod run or drod sweep."
        raise DrodError(faults[0] if faults else f"There is no finished run in {paths[0]}. {hint}")
    warnings += [f"Left out: {fault}" for fault in faults]
    return runs


def _search(path: Path) -> Iterator[Path]:
    """Yield manifests, and folders that a run has written to."""
    if not os.path.isdir(path):  # noqa: PTH112 (unlike Path.is_dir, it never raises)
        if not os.path.exists(path):  # noqa: PTH110
            raise DrodError(f"There is no folder {path}. Name the --out of drod run or drod sweep.")
        if not path.name.endswith((MANIFEST_SUFFIX, RESULTS_FILE)):
            raise DrodError(f"{path} is a file. Name the folder of a run or of a sweep.")
        yield path if path.name.endswith(MANIFEST_SUFFIX) else path.parent
        return
    visited = set()
    for parent, folders, files in os.walk(path, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        if RESULTS_FILE in files or ("config.toml" in files and "checkpoint" in folders):
            yield Path(parent)
        # Hidden names include the "._" files that macOS adds to an archive.
        yield from (Path(parent, name) for name in sorted(files) if _is_manifest(name))
        folders[:] = sorted(name for name in folders if not name.startswith("."))


def _is_manifest(name: str) -> bool:
    return name.endswith(MANIFEST_SUFFIX) and not name.startswith(".")


def _read(folder: Path, cell: ExpectedCell | None, faults: list[str]) -> Run | None:
    arm = cell.arm if cell else ""
    try:
        if (folder / RESULTS_FILE).exists():
            results = _validated(read_results(folder), folder)
            return Run(folder, results.config, arm, results)
        settings = cell.settings if cell else load_settings(folder / "config.toml")
        return Run(folder, settings, arm, None, _state(folder))
    except DrodError as error:
        faults.append(str(error))
        return Run(folder, cell.settings, arm, None, "unreadable") if cell else None


def _validated(results: Results, folder: Path) -> Results:
    scores = [
        score
        for scored in (results.fleet, *results.tiers)
        # In a real fleet, a tier goes unscored if no client that can run it was there.
        if scored is results.fleet or not math.isnan(scored.class_il)
        for score in (scored.class_il, scored.task_il, scored.forgetting or 0)
    ]
    if len(results.tiers) != len(results.config.fleet.budgets) or not all(map(math.isfinite, scores)):
        raise DrodError(f"{folder / RESULTS_FILE} is damaged: it lacks a tier or a score.")
    return results


def _state(folder: Path) -> str:
    with suppress(OSError), failure_file(folder).open(encoding="utf-8", errors="replace") as file:
        return f"failed: {shortened(file.readline(10_000).strip(), _LONGEST_REASON)}"
    return "unfinished" if folder.exists() else "not started"
