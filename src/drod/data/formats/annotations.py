"""JSON, JSON Lines and XML exports of labelling tools, flattened to one record of text for each image."""

import io
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from drod.data.formats.text import UnreadableTableError, read_text, require_small
from drod.data.names import ROLES

SUFFIXES = (".json", ".jsonl", ".ndjson", ".xml")

_VALUES_IN_A_ROW = 8  # which take as much memory as a table's row
# Label Studio keeps a model's guesses and unfinished work beside the labels.
_NOT_LABELS = {"predictions", "prediction", "drafts"}


def read_records(path: Path) -> list[dict[str, str]]:
    """Nested fields go by their innermost key. A key with several values gets a JSON list of them."""
    text = read_text(path).text
    require_small(path, lines=sum(map(text.count, "{[<,")) // _VALUES_IN_A_ROW)
    try:
        items = _xml_items(text) if path.suffix.casefold() == ".xml" else _json_items(text, path)
        require_small(path, lines=len(items))
        return [_flattened(item) for item in items]
    except (ElementTree.ParseError, RecursionError, KeyError, TypeError, ValueError) as error:
        raise UnreadableTableError(
            f"{path} is not a valid table of labels ({error}). Export it again."
        ) from error


def _json_items(text: str, path: Path) -> list[Any]:
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        if path.suffix.casefold() == ".json" and error.msg != "Extra data":
            raise
        lines = enumerate(io.StringIO(text, newline=None), 1)
        return [_json_line(line, number, path) for number, line in lines if line.strip()]
    if not isinstance(content, dict):
        return content if isinstance(content, list) else []
    if {"images", "annotations", "categories"} <= content.keys():
        return _coco_items(content)
    if path.suffix.casefold() != ".json":
        return [content]
    if all(
        isinstance(value, list) and all(isinstance(item, str) for item in value) for value in content.values()
    ):
        rows = [{"path": name, "label": label} for label, names in content.items() for name in names]
        if len({row["path"] for row in rows}) > len(content):  # each class lists its files, as in Food-101
            return rows
    lists = [
        value
        for value in content.values()
        if value and isinstance(value, list) and isinstance(value[0], dict | list)
    ]
    return (
        max(lists, key=len) if lists else [{"path": name, "label": label} for name, label in content.items()]
    )


def _json_line(line: str, number: int, path: Path) -> Any:
    try:
        return json.loads(line.lstrip("\ufeff"))
    except json.JSONDecodeError as error:
        raise UnreadableTableError(
            f"Line {number} of {path} is not valid JSON ({error.msg}). Correct it."
        ) from error


def _coco_items(content: dict[str, Any]) -> list[Any]:
    names = {category["id"]: category["name"] for category in content["categories"]}
    labels = defaultdict(list)
    for annotation in content["annotations"]:
        labels[annotation["image_id"]].append(names[annotation["category_id"]])
    return [
        {"path": image["file_name"], "label": labels[image["id"]], "group": image.get("seq_id")}
        for image in content["images"]
    ]


def _xml_items(text: str) -> list[Any]:
    """CVAT's format for images: `<image name="a.jpg"><tag label="cat"/></image>`."""
    if "<!ENTITY" in text:  # entities can expand without bound
        raise ValueError("it declares entities")
    return [
        {
            "path": image.get("name"),
            "label": [child.get("label") for child in image.findall("tag") or image],
            "split": subset if (subset := image.get("subset", "")).casefold() in ROLES else None,
        }
        for image in ElementTree.fromstring(text).iter("image")
    ]


def _flattened(item: Any) -> dict[str, str]:
    if isinstance(item, list):
        item = {f"column {number}": cell for number, cell in enumerate(item, 1)}
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for key, value in _leaves("", item):
        values[key][value] = None
    return {
        key: json.dumps(list(own), ensure_ascii=False) if len(own) > 1 else next(iter(own))
        for key, own in values.items()
    }


def _leaves(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if key == "annotations" and isinstance(value, dict) and "result" in value:
        # The rest is Label Studio's bookkeeping, whose `task` and `ground_truth` would be misread.
        yield from _leaves("result", None if value.get("was_cancelled") else value["result"])
    elif isinstance(value, dict):
        for inner, item in value.items():
            if inner not in _NOT_LABELS:
                yield from _leaves(inner, item)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(key, item)
    elif value is not None:
        yield key, str(value).strip().encode(errors="backslashreplace").decode()
