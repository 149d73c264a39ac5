"""Images that were handed over in Python, kept in the cache under a name that is a hash of their content.

So they are a source like any other: a run's settings name them, and other images make other settings.
"""

import hashlib
import math
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from drod._utils import machine
from drod._utils.errors import DrodError
from drod._utils.files import cannot_write, make_folder, move_into_place, read_json, write_text
from drod.data.catalog import Catalog, Part, make_catalog
from drod.data.names import Role
from drod.data.tasks import task_order

STORED_FORMAT = 1

_NAME = re.compile(r"python:([0-9a-f]{16})")
_HINT = "Hand the same data to drod in Python again, on this machine, and it gets the same name."

Example = tuple[NDArray[np.uint8], str, str, str]
"""Pixels [H, W, C] or [H, W], and the label, the client and the task. The last two may be empty."""


class _Split(BaseModel):
    start: int
    """Where its pixels begin in their file."""
    shapes: list[tuple[int, ...]] = []
    labels: list[str] = []
    clients: list[str] = []
    tasks: list[str] = []


class _Index(BaseModel):
    format: int = STORED_FORMAT
    classes: list[str]
    tasks: list[str]
    """In order, if the user gave one."""
    splits: dict[Role, _Split] = {}
    size: int = 0
    is_scale_guessed: bool = False
    """As of the last time that they were handed over. It is no part of their name."""


def is_stored(source: str) -> bool:
    return bool(_NAME.fullmatch(source))


def folder() -> Path:
    return machine.cache_folder() / "python"


def write(
    splits: Mapping[Role, Iterable[Example]], classes: list[str], tasks: list[str], is_scale_guessed: bool
) -> str:
    """Store the examples, one in memory at a time, and return their name."""
    index, digest = _Index(classes=classes, tasks=tasks, is_scale_guessed=is_scale_guessed), hashlib.sha256()
    try:
        make_folder(folder())
        with tempfile.TemporaryDirectory(dir=folder()) as scratch:
            with (pixels := Path(scratch, "pixels")).open("wb") as file:
                for role, examples in splits.items():
                    split = index.splits[role] = _Split(start=file.tell())
                    for image, label, client, task in examples:
                        file.write(content := image.tobytes())
                        digest.update(content)
                        split.shapes.append(image.shape)
                        split.labels.append(label)
                        split.clients.append(client)
                        split.tasks.append(task)
                index.size = file.tell()
            digest.update(index.model_dump_json(exclude={"is_scale_guessed"}).encode())
            name = digest.hexdigest()[:16]
            move_into_place(pixels, folder() / f"{name}.pixels")
    except OSError as error:
        raise cannot_write(folder(), error) from error
    write_text(folder() / f"{name}.json", index.model_dump_json())
    return f"python:{name}"


def read(source: str) -> Catalog:
    path = folder() / f"{source.partition(':')[2]}.pixels"
    if not path.is_file():
        raise DrodError(f"The images of {source} are not in {folder()}. {_HINT}")
    index = read_json(path.with_suffix(".json"), STORED_FORMAT, _Index, _HINT)
    if path.stat().st_size != index.size:
        raise DrodError(f"{path} is damaged. {_HINT}")
    parts = {
        role: Part(
            split.labels,
            partial(_pictures, path, split),
            [path],
            member=f"{source} {role}",
            clients=split.clients if any(split.clients) else None,
            tasks=split.tasks if any(split.tasks) else None,
        )
        for role, split in index.splits.items()
    }
    named = task_order(parts["train"].tasks or ())
    tasks = [task for task in index.tasks if task in named] or named
    catalog = make_catalog(source, parts, declared_classes=index.classes, tasks=tasks, layout="from Python")
    return replace(catalog, is_scale_guessed=index.is_scale_guessed)


def _pictures(path: Path, split: _Split) -> Iterator[NDArray[np.uint8]]:
    with path.open("rb") as file:
        file.seek(split.start)
        for shape in split.shapes:
            yield np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)
