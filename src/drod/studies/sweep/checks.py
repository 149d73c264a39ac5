"""Checks before a sweep trains: whether each cell can run, and which are finished already."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.machine import usable_cores
from drod.data import load_dataset, make_scenario
from drod.results.schema import Results, read_results
from drod.settings.data import DataSettings
from drod.settings.keys import as_flat, derived, differences
from drod.settings.learners import data_as_used
from drod.studies.sweep.cells import Cell
from drod.studies.sweep.local import divide_machine


def check_data(cells: Sequence[Cell], display: Display) -> dict[Path, str]:
    """Load and split each cell's data, and return its fingerprint by folder. This also fills the cache."""
    by_data: dict[DataSettings, list[Cell]] = {}
    for cell in cells:
        by_data.setdefault(data_as_used(cell.settings), []).append(cell)
    fingerprints: dict[Path, str] = {}
    for data, sharing in by_data.items():
        dataset = load_dataset(data, display)
        for cell in {one.settings.fleet.model_dump_json(): one for one in sharing}.values():
            make_scenario(dataset, cell.settings)
        fingerprints |= {cell.folder: dataset.fingerprint for cell in sharing}
    return fingerprints


def check_machine(cells: Sequence[Cell], jobs: int, display: Display) -> None:
    """Raise now if a cell would fail as it starts, as with a model that is too large or a missing GPU."""
    from drod.runs.learner import learner_for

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
    differing = differences(results.config, cell.settings).keys() - derived(cell.settings)
    return results if not differing and fingerprint in (None, results.data_fingerprint) else None
