"""One module for each format, and the choice among them."""

from pathlib import Path

from drod.data.catalog import Catalog
from drod.data.formats import idx, named, npz, parquet
from drod.display import Display
from drod.errors import DrodError
from drod.settings.data import DataSettings


def open_source(settings: DataSettings, display: Display) -> Catalog:
    if settings.source in named.CLASS_COUNTS:
        return named.read(settings, display)
    path = Path(settings.source).expanduser()
    if not path.exists():
        raise DrodError(f"{path} does not exist. Give a path, or one of: {', '.join(named.CLASS_COUNTS)}.")
    if path.suffix == ".npz":
        return npz.read(path)
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    if found := [file for file in files if file.suffix == ".parquet"]:
        return parquet.read(path, found, settings.label_column)
    return idx.read(path, [file for file in files if idx.is_idx(file)])
