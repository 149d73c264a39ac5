"""`drod sweep`: checks every cell, runs the unfinished ones, and collects the results and failures."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod._utils.files import Source, as_path, write_text
from drod._utils.machine import usable_cores
from drod.data import load_dataset, make_scenario
from drod.results.labels import counted
from drod.results.schema import Results, read_results
from drod.runs.folder import data_as_begun
from drod.settings import load_settings
from drod.settings.config_file import require_known
from drod.settings.data import READING_KEYS, DataSettings
from drod.settings.keys import as_flat, derived, differences, flatten
from drod.settings.learners import data_as_used
from drod.studies.manifest import failure_file
from drod.studies.sweep.cells import Cell, expand, manifest_name, manifest_of, shadowed_arms
from drod.studies.sweep.cluster import require_cluster, run_on_ray
from drod.studies.sweep.grid import read_grid
from drod.studies.sweep.local import divide_machine, run_locally
from drod.studies.sweep.worker import Failure

DEFAULT_OUT = Path("runs", "sweeps")
MAX_JOBS = 1024


@dataclass(frozen=True)
class SweepOutcome:
    """The finished and failed cells, by folder. With a shard, only that shard's cells."""

    manifest: Path
    """Lists all the grid's cells. `drod.report` takes it in place of a folder."""
    finished: dict[Path, Results]
    failed: dict[Path, str]
    """The reason for each failure."""
    outdated: tuple[Path, ...]
    """Finished cells that began before the source of a plugin that they use changed."""


def sweep(
    grid: Source,
    *,
    preset: Source | None = None,
    data: Source | None = None,
    out: Source | None = None,
    overrides: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    shard: tuple[int, int] | None = None,
    ray: str | None = None,
    display: Display | None = None,
) -> SweepOutcome:
    """Run every cell of a shipped grid or a grid file that is not finished in `out` (`runs/sweeps`).

    `preset` replaces the grid's base, and `overrides` pin settings in every cell: `{"train.rounds": 5}`.
    `jobs` cells run at once: by default one, or as many as fit on the Ray cluster at the address `ray`.
    `shard=(i, n)` takes every nth cell. A bad setting raises `DrodError` before any cell runs, whereas
    a cell that fails later is listed in the outcome.
    """
    display = display or Display()
    _check_arguments(jobs, shard)
    parsed = read_grid(grid)
    pins = flatten(overrides or {}) | ({} if data is None else {"data.source": os.fspath(data)})
    # Checked apart, so that a mistyped name is not blamed on the grid.
    if preset is not None:
        load_settings(preset)
    require_known(pins)
    if ray is not None:
        require_cluster(ray)
    base = parsed.base if preset is None else preset
    folder = as_path(DEFAULT_OUT if out is None else out)
    everything = expand(parsed, base, pins, folder, display)
    for arm in shadowed_arms(parsed, everything, pins):
        display.warn(
            f"The arm {arm} is left out: in the settings that take effect, it repeats an earlier arm."
        )
    cells = everything if shard is None else everything[(shard[0] - 1) % shard[1] :: shard[1]]
    # A cluster's data need not be on this machine.
    fingerprints = check_data(cells, display) if ray is None else {}
    finished = {
        cell.folder: results
        for cell in cells
        if (results := finished_results(cell, fingerprints.get(cell.folder)))
    }
    waiting = [cell for cell in cells if cell.folder not in finished]
    if ray is None:
        check_machine(waiting, jobs or 1, display)
    manifest = folder / manifest_name(parsed, base, pins)
    write_text(manifest, manifest_of(everything).model_dump_json())

    whole = f" of the grid's {len(everything):,}" if shard else ""
    display.note(
        f"{counted(len(cells), 'cell')}{whole} in {folder}: "
        f"{len(finished):,} finished already, {len(waiting):,} to run."
    )
    failed: dict[Path, str] = {}
    if waiting:
        outcomes = run_on_ray(waiting, ray, jobs) if ray else run_locally(waiting, jobs or 1, display)
        with closing(outcomes), display.progress("Cells", len(cells), len(finished)) as advance:
            for cell, failure in outcomes:
                _record(cell, failure)
                if failure:
                    failed[cell.folder] = failure.line
                    display.warn(f"{cell.folder.name} failed: {failure.line}")
                    advance("")
                else:
                    finished[cell.folder] = results = read_results(cell.folder)
                    advance(f"{cell.folder.name}: class-IL {results.fleet.class_il:.1f}")
    return SweepOutcome(manifest, finished, failed, _outdated(cells, finished, display))


def _check_arguments(jobs: int | None, shard: tuple[int, int] | None) -> None:
    if jobs is not None and not 1 <= jobs <= MAX_JOBS:
        raise DrodError(f"--jobs takes 1 to {MAX_JOBS}, not {jobs}.")
    if shard is not None and not (shard[1] >= 1 and 0 <= shard[0] <= shard[1]):
        raise DrodError(
            f"There is no shard {shard[0]}/{shard[1]}. In --shard I/N, I runs from 1 to N, or from 0 to N−1."
        )


def _record(cell: Cell, failure: Failure | None) -> None:
    with suppress(DrodError, OSError):  # a full disk may be the very reason for the failure
        if failure:
            text = f"{failure.line}\n{failure.traceback}"
            write_text(failure_file(cell.folder), text.encode(errors="backslashreplace").decode())
        else:
            failure_file(cell.folder).unlink()


def _outdated(cells: Sequence[Cell], finished: Mapping[Path, Results], display: Display) -> tuple[Path, ...]:
    outdated = []
    for cell in (cell for cell in cells if cell.folder in finished):
        then = finished[cell.folder].plugin_digests
        if changed := [name for name, digest in cell.plugin_digests.items() if then.get(name) != digest]:
            outdated.append(cell.folder)
            display.warn(
                f"{cell.folder} was run before the source of {listing(changed)} changed. "
                "Delete that folder to run it again."
            )
    return tuple(outdated)


def check_data(cells: Sequence[Cell], display: Display) -> dict[Path, str]:
    """Load and split each cell's data, and return its fingerprint by folder. This also fills the cache."""
    by_data: dict[DataSettings, list[Cell]] = {}
    for cell in cells:
        by_data.setdefault(data_as_begun(cell.folder, data_as_used(cell.settings)), []).append(cell)
    fingerprints: dict[Path, str] = {}
    for data, sharing in by_data.items():
        dataset = load_dataset(data, display)
        for cell in {cell.settings.fleet.model_dump_json(): cell for cell in sharing}.values():
            make_scenario(dataset, cell.settings)
        fingerprints |= {cell.folder: dataset.fingerprint for cell in sharing}
    return fingerprints


def check_machine(cells: Sequence[Cell], jobs: int, display: Display) -> None:
    """Raise now if a cell would fail as it starts, as with a model that is too large or a missing GPU."""
    from drod.learners import learner_for

    share = divide_machine(jobs, usable_cores(), gpus=[])[-1]
    distinct = {json.dumps(as_flat(cell.settings) | {"seed": None}): cell for cell in cells}
    with tempfile.TemporaryDirectory() as empty:  # a fault in one cell's own folder must not stop the others
        for cell in distinct.values():
            try:
                learner_for(cell.settings).check_setup(share.applied_to(cell.settings), Path(empty), display)
            except DrodError as error:
                raise DrodError(f"{error}\nThat is in the cell {cell.folder.name}.") from error


def finished_results(cell: Cell, fingerprint: str | None) -> Results | None:
    """The results in the cell's folder if they match its settings and data, or else None."""
    try:
        results = read_results(cell.folder)
    except DrodError:
        return None
    differing = differences(results.config, cell.settings).keys() - {*derived(cell.settings), *READING_KEYS}
    return results if not differing and fingerprint in (None, results.data_fingerprint) else None
