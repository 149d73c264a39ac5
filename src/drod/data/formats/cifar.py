"""The official CIFAR-10 and CIFAR-100 downloads: Python or binary version."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drod._utils.errors import DrodError, listing, suggestion
from drod.data.catalog import Catalog, Part, make_catalog
from drod.data.formats import pickles
from drod.data.names import Role, tidy

MAX_BYTES = 2**29

_IMAGE_BYTES = 3 * 32 * 32


class _Version(NamedTuple):
    batches: dict[Role, tuple[str, ...]]
    name_files: dict[str, str]
    """For each column of labels, in the order that a binary record has them, the file of class names."""


def _ten_classes(suffix: str, name_file: str) -> _Version:
    train = tuple(f"data_batch_{number}{suffix}" for number in range(1, 6))
    return _Version({"train": train, "test": (f"test_batch{suffix}",)}, {"label": name_file})


_VERSIONS = (
    _ten_classes("", "batches.meta"),
    _ten_classes(".bin", "batches.meta.txt"),
    _Version({"train": ("train",), "test": ("test",)}, {"coarse_label": "meta", "fine_label": "meta"}),
    _Version(
        {"train": ("train.bin",), "test": ("test.bin",)},
        {"coarse_label": "coarse_label_names.txt", "fine_label": "fine_label_names.txt"},
    ),
)
_FILE_NAMES = {
    name
    for version in _VERSIONS
    for names in (*version.batches.values(), version.name_files.values())
    for name in names
}


def is_unpacked(files: Sequence[Path]) -> bool:
    return _version_of({path.name for path in files}) is not None


def read_unpacked(folder: Path, files: Sequence[Path], label_column: str) -> Catalog:
    files = [path for path in files if path.name in _FILE_NAMES]
    try:
        if sum(path.stat().st_size for path in files) > MAX_BYTES:
            raise DrodError(f"{folder} is not a CIFAR download, which has at most {MAX_BYTES >> 20} MB.")
        contents = {path.name: path.read_bytes() for path in files}
    except OSError as error:
        raise DrodError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return _catalog(folder, contents, files, label_column)


def _version_of(names: Collection[str]) -> _Version | None:
    return next((version for version in _VERSIONS if version.batches["train"][0] in names), None)


def _catalog(source: Path, contents: dict[str, bytes], files: Sequence[Path], label_column: str) -> Catalog:
    version = _version_of(contents)
    assert version is not None
    columns = list(version.name_files)
    column = label_column or columns[-1]
    if column not in columns:
        raise DrodError(f"data.label_column is {column}, which {source} lacks. {suggestion(column, columns)}")
    needed = [version.name_files[column], *version.batches["train"], *version.batches["test"]]
    if missing := [name for name in needed if name not in contents]:
        raise DrodError(f"{source} lacks {listing(missing)}. Download and unpack it again.")
    name = needed[0]
    try:
        classes = _class_names(name, contents[name], column)
        batches = {}
        for name in needed[1:]:
            batches[name] = _batch(name, contents.pop(name), columns, column, len(classes))
    except ValueError as error:
        raise DrodError(f"{name} in {source} is not a CIFAR file: {error}. Download it again.") from error
    parts = {
        role: _part([batches[name] for name in names], classes, files, role)
        for role, names in version.batches.items()
    }
    return make_catalog(source, parts, declared_classes=classes, layout="a CIFAR download")


def _class_names(name: str, content: bytes, column: str) -> list[str]:
    names = (
        content.split() if name.endswith(".txt") else pickles.read_dictionary(content).get(f"{column}_names")
    )
    if not isinstance(names, list):
        raise ValueError("it lists no class names")
    return [tidy(pickles.as_text(name)) for name in names]


class _Batch(NamedTuple):
    rows: NDArray[np.uint8]
    """[N, 3072]: the red, green and blue plane of each image."""
    labels: list[int]


def _batch(name: str, content: bytes, columns: list[str], column: str, classes: int) -> _Batch:
    if name.endswith(".bin"):
        if len(content) % (record_bytes := len(columns) + _IMAGE_BYTES):
            raise ValueError("it ends in the middle of an image")
        records = np.frombuffer(content, np.uint8).reshape(-1, record_bytes)
        rows, labels = records[:, len(columns) :], records[:, columns.index(column)].tolist()
    else:
        table = pickles.read_dictionary(content)
        rows, labels = pickles.byte_array(table.get("data")), table.get(f"{column}s")
    if not isinstance(labels, list) or rows.shape != (len(labels), _IMAGE_BYTES):
        raise ValueError("it does not have one label for each image of 32×32")
    if not all(isinstance(label, int) and 0 <= label < classes for label in labels):
        raise ValueError(f"it has labels beyond its {classes} classes")
    return _Batch(rows, labels)


def _part(batches: list[_Batch], classes: list[str], files: Sequence[Path], role: Role) -> Part:
    return Part(
        labels=[classes[label] for batch in batches for label in batch.labels],
        pictures=lambda: (
            row.reshape(3, 32, 32).transpose(1, 2, 0) for batch in batches for row in batch.rows
        ),
        files=files,
        member=role,
    )
