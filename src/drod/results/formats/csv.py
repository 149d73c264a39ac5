"""A table as CSV: one row of headers, and unrounded numbers in columns of their own."""

import csv
import io

from drod.results.document import Entry, Quantity, Table
from drod.results.labels import escape_formula, one_line


def to_csv(table: Table) -> bytes:
    headed = any(block.heading for block in table.blocks)
    rows = [(block.heading, row) for block in table.blocks for row in block.rows]
    columns = [
        (index, part)
        for index in range(len(table.headers))
        for part in dict.fromkeys(part for _, row in rows for part in _parts(row[index]))
    ]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    headers = [f"{table.headers[index].rstrip(' ↑↓')} {part}".rstrip() for index, part in columns]
    writer.writerow(map(_cell, ["Condition"] * headed + headers))
    for heading, row in rows:
        writer.writerow([_cell(heading)] * headed + [_parts(row[index]).get(part) for index, part in columns])
    return text.getvalue().encode("utf-8-sig")  # without the mark, Excel misreads θ and ×


def _parts(entry: Entry) -> dict[str, str | float | None]:
    return dict(entry.parts) if isinstance(entry, Quantity) else {"": _cell(entry)}


def _cell(text: str) -> str:
    return escape_formula(one_line(text))
