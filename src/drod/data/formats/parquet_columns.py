"""Which columns of a Parquet file hold the images and the labels, and what the labels are called."""

import json
from pathlib import Path
from typing import Any

from drod._utils.errors import DrodError, listing, suggestion
from drod.data.names import letters, tidy

_IMAGE_COLUMNS = ("image", "img")
_PATH_COLUMNS = (*_IMAGE_COLUMNS, "path", "filepath", "imagepath", "filename", "file")
_LABEL_COLUMNS = ("label", "fine_label", "labels", "class", "category", "target")


def class_names(schema: Any) -> dict[str, list[str]]:
    """The names that the file's metadata gives to the numbers in each column of classes."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: _distinct([tidy(str(name)) for name in feature["names"]])
            for column, feature in features.items()
            if column in schema.names and isinstance(feature, dict) and "names" in feature
        }
    except (TypeError, KeyError, ValueError, AttributeError, RecursionError):
        return {}


def _distinct(names: list[str]) -> list[str]:
    """Keep apart classes that share a name, as the bird and the machine called crane do in ImageNet."""
    seen: set[str] = set()
    distinct = []
    for number, name in enumerate(names):
        distinct.append(f"{name} ({number})" if name in seen else name)
        seen.add(name)
    return distinct


def find_label_column(path: Path, columns: list[str], class_columns: list[str], chosen: str) -> str:
    if chosen:
        if chosen not in columns:
            raise DrodError(
                f"data.label_column is {chosen}, which {path} lacks. {suggestion(chosen, columns)}"
            )
        return chosen
    usual = [column for name in _LABEL_COLUMNS for column in columns if column.casefold() == name]
    if usual or len(class_columns) == 1:
        return (usual or class_columns)[0]
    raise DrodError(
        f"Cannot tell which column of {path} holds the labels. "
        f"Set data.label_column to one of: {listing(class_columns or columns)}."
    )


def find_image_column(path: Path, schema: Any) -> str:
    from pyarrow import types

    def holds_files(kind: Any) -> bool:
        if types.is_struct(kind):
            return bool(kind.get_field_index("bytes") >= 0)
        return bool(types.is_binary(kind) or types.is_large_binary(kind))

    columns: list[str] = [field.name for field in schema if holds_files(field.type)] or [
        field.name for field in schema if is_text(field.type) and letters(field.name) in _PATH_COLUMNS
    ]
    usual = [column for column in columns if column.casefold() in _IMAGE_COLUMNS]
    if usual or len(columns) == 1:
        return (usual or columns)[0]
    raise DrodError(
        f"{path} needs one column of image files, called image if there are several. "
        f"Its columns are: {listing(schema.names)}."
    )


def is_text(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_string(kind) or types.is_large_string(kind))
