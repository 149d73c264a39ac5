"""Finds the header and the rows of a table: delimited text, a list, a workbook, or exported annotations."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from drod._utils.errors import DrodError
from drod.data.file_tree import IMAGE_NAME, IMAGE_SUFFIX
from drod.data.formats import annotations
from drod.data.formats.text import MAX_CELLS, MAX_COLUMNS, read_text, require_small
from drod.data.formats.workbook import read_sheets
from drod.data.names import tidy

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".lst", ".xlsx", ".xlsm", *annotations.SUFFIXES)
MAX_ROWS_ABOVE_HEADER = 50

_PATH_AND_LABEL = re.compile(rf"(.*?{IMAGE_SUFFIX}|\S+)\s+(.*)", re.I)
_DELIMITERS = ",;\t|"
_NUMBERS = re.compile(r"[-0-9.\s]+")
_SAMPLE = 200
_FORMULA_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE)!)")
_WHOLE_NUMBER = re.compile(r"(-?[0-9]*)([.,]0{1,2})?")


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    header: list[str]
    """For a table without one, the columns' numbers from 1."""
    rows: list[Row]
    """Every row below the header that is not empty, with exactly one cell for each column."""
    has_header: bool = True
    is_unicode: bool = True


_Reading = Callable[[], Iterator[Row]]
"""One way to split the file into rows, from one line on."""


def find_table(
    path: Path, header_rank: Callable[[list[str]], int], names_image: Callable[[str], bool]
) -> Table | None:
    """The table under the first row of the best `header_rank`, or else around the first to name an image."""
    suffix, is_unicode = path.suffix.casefold(), True
    if suffix in annotations.SUFFIXES:
        records = annotations.read_records(path)
        header = list(dict.fromkeys(title for record in records for title in record))
        require_small(path, lines=len(records), columns=len(header))
        rows = [
            Row(line, [record.get(title, "") for title in header]) for line, record in enumerate(records, 1)
        ]
        return Table(header, rows) if rows else None
    if suffix.startswith(".xls"):
        dialects = [_sheet_readings(sheet) for sheet in read_sheets(path)]
    else:
        text, is_unicode = read_text(path)
        dialects = _text_readings(text, path)

    firsts = [[_first_row(reading) for reading in dialect] for dialect in dialects]
    order = sorted((start, way) for way, dialect in enumerate(dialects) for start in range(len(dialect)))
    # Any two words would pass for the header of a list, so a list is known by its images alone.
    delimited = [(start, way) for start, way in order if suffix.startswith(".xls") or way < len(_DELIMITERS)]
    start, way = max(delimited, key=lambda place: header_rank(firsts[place[1]][place[0]]), default=(0, 0))
    if delimited and header_rank(header := firsts[way][start]):
        return Table(header, _rows(islice(dialects[way][start](), 1, None), header, path), True, is_unicode)
    # The wrong delimiter can leave an image's name whole too, but it gives fewer cells.
    for start, way in sorted(order, key=lambda place: (place[0], -len(firsts[place[1]][place[0]]))):
        cells = firsts[way][start]
        if _filled(cells) > 1 and (
            images := [place for place, cell in enumerate(cells) if names_image(cell)]
        ):
            table = _around(dialects[way], firsts[way], start, images, path)
            return table._replace(is_unicode=is_unicode)
    return None


def _around(
    readings: list[_Reading], firsts: list[list[str]], start: int, images: list[int], path: Path
) -> Table:
    """The table whose row `start` names an image in the columns `images`. Earlier ones may be missing."""
    width = len(firsts[start])
    while start and _filled(above := firsts[start - 1]) > 1 and len(above) > images[-1]:
        start -= 1
        if not any(
            IMAGE_NAME.fullmatch(above[place]) or re.search("[0-9]", above[place]) for place in images
        ):
            return Table(above, _rows(islice(readings[start](), 1, None), above, path))
    header = [str(number + 1) for number in range(width)]
    return Table(header, _rows(readings[start](), header, path, has_header=False), has_header=False)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _first_row(reading: _Reading) -> list[str]:
    with suppress(DrodError):  # a title, or the wrong delimiter, can leave a quote open
        return next(reading()).cells
    return []


def _sheet_readings(sheet: list[list[str]]) -> list[_Reading]:
    rows = [Row(line, cells) for line, cells in enumerate(sheet, 1) if any(cells)]
    return [partial(islice, rows, start, None) for start in range(min(len(rows), MAX_ROWS_ABOVE_HEADER + 1))]


def _text_readings(text: str, path: Path) -> list[list[_Reading]]:
    require_small(path, lines=max(text.count("\n"), text.count("\r")))
    lines = io.StringIO(text, newline="").readlines()
    filled = (number for number, line in enumerate(lines) if line.strip(_DELIMITERS + ' \u00a0"\r\n'))
    starts = list(islice(filled, MAX_ROWS_ABOVE_HEADER + 1))
    widest = max((lines[start].count(mark) for start in starts for mark in _DELIMITERS), default=0)
    require_small(path, columns=widest + 1)
    delimited: list[list[_Reading]] = [
        [partial(_records, lines, start, delimiter, path) for start in starts] for delimiter in _DELIMITERS
    ]
    separator = _list_separator(lines[:: len(lines) // _SAMPLE + 1])
    return [*delimited, [partial(_list_records, lines, start, separator) for start in starts]]


def _list_separator(lines: list[str]) -> str:
    """What parts the columns after a list's paths: any space if they have one of numbers, or else padding."""
    matches = (_PATH_AND_LABEL.fullmatch(line.strip()) for line in lines if IMAGE_NAME.match(line))
    rows = [match[2].split() for match in matches if match]
    has_numbers = any(all(map(_NUMBERS.fullmatch, column)) for column in zip(*rows, strict=False))
    return r"\s+" if has_numbers and len(set(map(len, rows))) == 1 else r"\s{2,}|\t"


def _list_records(lines: list[str], start: int, separator: str) -> Iterator[Row]:
    """Lines such as `cats/my photo.jpg 3` or `7.jpg hot dog`."""
    for number, line in enumerate(islice(lines, start, None), start + 1):
        if line.startswith("#") or not (match := _PATH_AND_LABEL.fullmatch(line.strip().replace('"', ""))):
            yield Row(number, ["" if line.startswith("#") else line.strip()])
        else:
            cells = match[2].split() if _NUMBERS.fullmatch(match[2]) else re.split(separator, match[2])
            yield Row(number, [match[1], *cells[: MAX_COLUMNS + 1]])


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


def _rows(records: Iterator[Row], header: list[str], path: Path, has_header: bool = True) -> list[Row]:
    width = max(place for place, title in enumerate(header) if title) + 1
    rows: list[Row] = []
    require_small(path, columns=len(header))
    for line, cells in records:
        if len(rows) * len(header) > MAX_CELLS:
            require_small(path, lines=len(rows), columns=len(header))
        if any(cells[len(header) :]):
            above = f"under {width} headers" if has_header else f"after rows of {width}"
            raise DrodError(
                f"Line {line} of {path} has {len(cells)} cells {above}. "
                "Put quotes around a value that contains the delimiter, and give each image one label."
            )
        # Tables that were joined end to end repeat their header.
        if any(cells) and not (has_header and [cell.lstrip("\ufeff") for cell in cells] == header):
            rows.append(Row(line, (cells + [""] * len(header))[: len(header)]))
    return rows
