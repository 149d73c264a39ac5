"""Parquet files in the Hugging Face layout: a column of encoded images and a column of labels."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from drod._utils.errors import DrodError, listing
from drod._utils.extras import require_extra
from drod.data.catalog import Catalog, Encoded, Part, Picture, make_catalog, require_few_enough
from drod.data.formats.groups import is_id_column
from drod.data.formats.parquet_columns import class_names, find_image_column, find_label_column, is_text
from drod.data.formats.paths import PathResolver
from drod.data.names import Role, letters, role_in, tidy
from drod.settings.data import DataSettings

SUFFIXES = (".parquet", ".pq")

_ROWS_AT_ONCE = 32
_READ_BYTES = 2**20


class _Table(NamedTuple):
    path: Path
    image_column: str
    labels: list[str]
    """Empty where a row has no label."""
    classes: list[str]
    linked: dict[int, Path]
    """The image files of the rows that hold only a path."""
    has_split_column: bool
    ids: dict[str, list[str]]


def read(root: Path, files: Sequence[Path], settings: DataSettings) -> Catalog:
    by_role = _by_role(root, files)
    notes = []
    if others := by_role.pop(None, None):
        notes.append(f"These files are in no split, and are left out: {listing(f.name for f in others)}.")
    parts: dict[Role, Part] = {}
    classes: list[str] = []
    for role, paths in by_role.items():
        assert role is not None
        tables = [_read_table(path, settings) for path in paths]
        if len(by_role) == 1 and tables[0].has_split_column:
            notes.append(f"The column split of {paths[0].name} is not used. Save each split as its own file.")
        classes += dict.fromkeys(name for table in tables for name in table.classes)
        if role != "train" and not any(any(table.labels) for table in tables):
            notes.append(f"The {role} split has no labels, and is left out.")
        else:
            parts[role] = _part(tables)
    catalog = make_catalog(root, parts, declared_classes=classes, notes=notes, layout="Parquet files")
    return replace(catalog, has_columns=True)


def _by_role(root: Path, files: Sequence[Path]) -> dict[Role | None, list[Path]]:
    by_role: dict[Role | None, list[Path]] = defaultdict(list)
    for path in files:
        by_role[role_in(str(path.relative_to(root.parent if root in files else root)))].append(path)
    if list(by_role) == [None]:
        by_role = {"train": by_role[None]}
    if len(folders := sorted({path.parent for path in by_role.get("train", ())})) > 1:
        raise DrodError(f"{root} holds several Parquet datasets: {listing(folders)}. Name one of them.")
    return by_role


def _part(tables: list[_Table]) -> Part:
    for table in tables:
        if "" in table.labels:
            raise DrodError(
                f"Row {table.labels.index('') + 1} of {table.path} has no label. "
                "Label or remove the rows that have none."
            )
    return Part(
        labels=[label for table in tables for label in table.labels],
        pictures=lambda: (picture for table in tables for picture in _pictures(table)),
        files=[path for table in tables for path in (table.path, *table.linked.values())],
        member=tables[0].image_column,
        ids={
            title: [cell for table in tables for cell in table.ids[title]]
            for title in tables[0].ids
            if all(title in table.ids for table in tables)
        },
    )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    require_extra("parquet", f"Reading {path}")
    import pyarrow
    import pyarrow.parquet

    try:
        # PyArrow would otherwise hold a whole row group in memory, or even the whole file.
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=_READ_BYTES) as file:
            yield file
    except (OSError, pyarrow.ArrowException) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise DrodError(f"Cannot read {path} as Parquet: {cause}.\nDownload or write it again.") from error


def _read_table(path: Path, settings: DataSettings) -> _Table:
    with _opened(path) as file:
        require_few_enough(path, file.metadata.num_rows)
        schema = file.schema_arrow
        names = class_names(schema)
        label_column = find_label_column(path, schema.names, list(names), settings.label_column)
        image_column = find_image_column(path, schema)
        column = file.read([label_column], use_threads=False).column(0)
        values = column.to_pylist()
        titles = [title for title in schema.names if title != image_column and is_id_column(title, settings)]
        ids = file.read(titles, use_threads=False).to_pydict()
        linked = _linked_files(file, image_column, path.parent)
    classes = names.get(label_column, [])
    if not all(_is_label(value) for value in values):
        raise DrodError(
            f"The column {label_column} of {path} holds {column.type}, not one class for each image. "
            "Name another with data.label_column."
        )
    spelled = {value: _spell(value, classes, path) for value in set(values)}
    labels = [spelled[value] for value in values]
    ids = {title: [tidy(str(cell)) for cell in cells] for title, cells in ids.items()}
    return _Table(path, image_column, labels, classes, linked, "split" in map(letters, schema.names), ids)


def _is_label(value: object) -> bool:
    if isinstance(value, float):  # pandas stores whole numbers so when some are missing
        return value.is_integer() or math.isnan(value)
    return value is None or isinstance(value, int | str)


def _spell(value: object, classes: list[str], path: Path) -> str:
    if isinstance(value, float):
        value = int(value) if value.is_integer() else None
    if value is None or (value == -1 and classes):  # how Hugging Face marks a withheld label
        return ""
    if not (classes and isinstance(value, int)):
        return tidy(str(value))
    if not 0 <= value < len(classes):
        raise DrodError(f"{path} has the label {value}, but names {len(classes)} classes. Write it again.")
    return classes[value]


def _cells(file: Any, column: str) -> Iterator[tuple[int, Any]]:
    batches = file.iter_batches(_ROWS_AT_ONCE, columns=[column], use_threads=False)
    return enumerate((cell for batch in batches for cell in batch.column(0).to_pylist()), 1)


def _linked_files(file: Any, column: str, folder: Path) -> dict[int, Path]:
    # The footer's counts of nulls spare us reading the column in the usual case, with every image inside.
    groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
    chunks = (group.column(place) for group in groups for place in range(group.num_columns))
    counts = [chunk.statistics for chunk in chunks if chunk.path_in_schema == f"{column}.bytes"]
    if is_text(file.schema_arrow.field(column).type):
        paths = _cells(file, column)
    elif all(count is not None and count.null_count == 0 for count in counts):
        return {}
    else:
        paths = (
            (row, cell.get("path")) for row, cell in _cells(file, column) if cell and cell["bytes"] is None
        )
    resolver = PathResolver(folder)
    return {row: resolver.find_as_written(str(path)) or folder / str(path) for row, path in paths if path}


def _pictures(table: _Table) -> Iterator[Picture]:
    with _opened(table.path) as file:
        for row, cell in _cells(file, table.image_column):
            content = cell["bytes"] if isinstance(cell, dict) else cell
            if isinstance(content, bytes):
                yield Encoded(f"row {row} of {table.path}", content)
            elif row in table.linked:
                yield table.linked[row]
            else:
                raise DrodError(f"Row {row} of {table.path} holds no image. Remove the rows that have none.")
