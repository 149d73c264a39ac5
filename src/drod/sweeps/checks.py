"""What a sweep finds out before it trains: whether the data suits each cell, and what is done already."""

from collections.abc import Sequence
from pathlib import Path

from drod.data import Dataset, load_dataset, make_stream
from drod.display import Display
from drod.errors import DrodError
from drod.results import Results, read_results
from drod.settings.data import DataSettings
from drod.settings.keys import differences
from drod.sweeps.cells import Cell


def check_data(cells: Sequence[Cell], display: Display) -> dict[Path, str]:
    """Lay out each cell's data, and give its fingerprint. This also fills the cache before workers start."""
    by_data: dict[DataSettings, list[Cell]] = {}
    for cell in cells:
        by_data.setdefault(cell.settings.data, []).append(cell)
    fingerprints: dict[Path, str] = {}
    for data, sharing in by_data.items():
        dataset = load_dataset(data, display)
        _check_layouts(dataset, sharing)
        fingerprints |= {cell.folder: dataset.fingerprint for cell in sharing}
    return fingerprints


def _check_layouts(dataset: Dataset, cells: Sequence[Cell]) -> None:
    for cell in {one.settings.fleet.model_dump_json(): one for one in cells}.values():
        make_stream(dataset, cell.settings)


def finished_results(cell: Cell, fingerprint: str | None) -> Results | None:
    """The cell's results, if they are beyond doubt. Any other folder is for the run to resume or refuse."""
    try:
        results = read_results(cell.folder)
    except DrodError:
        return None
    same = not differences(results.config, cell.settings) and fingerprint in (None, results.data_fingerprint)
    return results if same else None
