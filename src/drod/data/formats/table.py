"""Finds the header and the rows of a table that a spreadsheet saved."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from drod._utils.errors import DrodError
from drod.data.names import tidy

MAX_ROWS_ABOVE_HEADER = 50

_DELIMITERS = ",;\t|"
_FORMULA_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE)!)")
_WHOLE_NUMBER = re.compile(r"(-?[0-9]*)([.,]0{1,2})?")


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    header: list[str]
    rows: Iterator[Row]
    """Every row below the header that is not empty, with exactly one cell for each column."""


def find_table(text: str, path: Path, is_header: Callable[[list[str]], bool]) -> Table | None:
    """Try each delimiter on the first lines, until one of them splits into the header."""
    lines = io.StringIO(text, newline="").readlines()
    filled = (number for number, line in enumerate(lines) if line.strip(_DELIMITERS + ' "\r\n'))
    for number in islice(filled, MAX_ROWS_ABOVE_HEADER + 1):
        for delimiter in _DELIMITERS:
            records = _records(lines, number, delimiter, path)
            with suppress(DrodError):  # a title, or the wrong delimiter, can leave a quote open
                if is_header(header := next(records).cells):
                    return Table(header, _rows(records, header, path))
    return None


def column_values(rows: Sequence[Row], place: int, title: str, path: Path) -> list[str]:
    """One column's cells as names. In a column of whole numbers, 3 and 3.0 are the same name."""
    values = [tidy(row.cells[place]) for row in rows]
    for row, value in zip(rows, values, strict=True):
        if _FORMULA_ERROR.fullmatch(value) or "\n" in value:
            raise DrodError(
                f"Line {row.line} of {path} has {value[:60]!r} as its {title}. Correct that cell."
            )
        # Spreadsheets write ? for each letter that a legacy encoding lacks, which merges names of one length.
        if "??" in value:
            raise DrodError(
                f"Line {row.line} of {path} has {value[:60]!r} as its {title}. "
                "If letters were lost, save the original sheet as CSV UTF-8."
            )
    plain = {}
    for value in set(values):
        if not (number := _WHOLE_NUMBER.fullmatch(unicodedata.normalize("NFKC", value))):
            return values
        plain[value] = number[1]
    return [plain[value] for value in values]


def _records(lines: list[str], start: int, delimiter: str, path: Path) -> Iterator[Row]:
    reader = csv.reader(islice(lines, start, None), delimiter=delimiter, skipinitialspace=True)
    first = start
    try:
        for cells in reader:
            end = start + reader.line_num
            # The lenient reader forgives spaces after a quote, but also lets an open one swallow rows.
            if end - first > 1:
                list(csv.reader(lines[first:end], delimiter=delimiter, skipinitialspace=True, strict=True))
            yield Row(first + 1, [cell.strip() for cell in cells])
            first = end
    except csv.Error as error:
        raise DrodError(
            f"Line {first + 1} of {path} is not valid CSV ({error}). Check its quotes."
        ) from error


def _rows(records: Iterator[Row], header: list[str], path: Path) -> Iterator[Row]:
    width = max(place for place, title in enumerate(header) if title) + 1
    for line, cells in records:
        if any(cells[len(header) :]):
            raise DrodError(
                f"Line {line} of {path} has {len(cells)} cells under {width} headers. "
                "Put quotes around a value that contains the delimiter."
            )
        # Tables that were joined end to end repeat their header.
        if any(cells) and [cell.lstrip("\ufeff") for cell in cells] != header:
            yield Row(line, (cells + [""] * width)[:width])
