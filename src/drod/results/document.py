"""A report's tables and charts, independent of the file format. All text here is unescaped."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from matplotlib.figure import Figure

from drod.results.labels import decimal

REPORT_FORMAT = 1
UNDEFINED = "–"

T = TypeVar("T")


@dataclass(frozen=True)
class Quantity:
    """A numeric table entry: its displayed text, and its unrounded values."""

    text: str
    parts: Mapping[str, float | None] = field(default_factory=dict)
    """One CSV column each, named by the table's header followed by this key."""
    best: bool = False


Entry = str | Quantity


@dataclass(frozen=True)
class Block:
    """Rows that belong together, under a heading if they need one."""

    rows: Sequence[Sequence[Entry]]
    heading: str = ""


@dataclass(frozen=True)
class Table:
    name: str
    """The stem of its files."""
    title: str
    caption: str
    headers: Sequence[str]
    blocks: Sequence[Block]
    text_columns: int = 1
    """The number of columns at the left that hold text. The others hold numbers."""


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    inches: tuple[float, float]
    draw: Callable[[Figure], None]


@dataclass(frozen=True)
class Matrices:
    """Lower-triangular matrices of percentages, each under its label."""

    title: str
    caption: str
    by_label: Mapping[str, Sequence[Sequence[float | None]]]


@dataclass(frozen=True)
class Document:
    title: str
    summary: str
    warnings: Sequence[str]
    parts: Sequence[Table | Chart | Matrices]


def number(value: float | None, style: str = ".1f") -> Quantity:
    value = None if value is None or math.isnan(value) else value
    return Quantity(UNDEFINED if value is None else decimal(value, style), {"": value})


def batches(items: Sequence[T], size: int, name: str) -> list[tuple[str, Sequence[T]]]:
    """Split `items` into chunks of `size`, for one table or figure each: `name`, `name-2`, and so on."""
    return [
        (f"{name}-{start // size + 1}" if start else name, items[start : start + size])
        for start in range(0, len(items), size)
    ]


def text_of(entry: Entry) -> str:
    return entry if isinstance(entry, str) else entry.text
