"""A document as Markdown, with GitHub's tables."""

import re
from collections.abc import Iterable

from drod.results.document import REPORT_FORMAT, Chart, Document, Entry, Table
from drod.results.labels import one_line

# Markup anywhere, what turns an address into a link, and what begins a list.
_MARKUP = re.compile(r"[\\`*_\[\]<>|#~&$@]|:(?=//)|(?<=www)\.|^[-+=]")


def escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def to_markdown(document: Document) -> str:
    pieces = [f"<!-- drod report, format {REPORT_FORMAT} -->", f"# {escape(document.title)}"]
    pieces += [escape(document.summary), *(f"> **Warning.** {escape(text)}" for text in document.warnings)]
    for part in document.parts:
        pieces += [f"## {escape(part.title)}", escape(part.caption)]
        if isinstance(part, Table):
            pieces.append(table_to_markdown(part))
        elif isinstance(part, Chart):
            pieces.append(f"![{escape(part.title)}]({part.name}.png)")
    return "\n\n".join(pieces) + "\n"


def table_to_markdown(table: Table) -> str:
    width = len(table.headers)
    rules = [":--"] * table.text_columns + ["--:"] * (width - table.text_columns)
    lines = [_line(map(escape, table.headers)), _line(rules)]
    for block in table.blocks:
        if block.heading:
            lines.append(_line([f"*{escape(block.heading)}*", *[""] * (width - 1)]))
        lines += [_line(map(_entry, row)) for row in block.rows]
    return "\n".join(lines)


def _entry(entry: Entry) -> str:
    if isinstance(entry, str):
        return escape(entry)
    return f"**{entry.text}**" if entry.best else entry.text


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
