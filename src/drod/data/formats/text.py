"""Text files in the encodings that spreadsheets save."""

from pathlib import Path
from typing import NamedTuple

from drod._utils import machine
from drod._utils.errors import DrodError

MAX_TEXT_BYTES = 2**29
MAX_COLUMNS = 2000
MAX_CELLS = 20_000_000

# What reading a table takes at its peak, with as much again for the rest of the process.
_MEMORY_PER_BYTE, _MEMORY_PER_LINE = 32, 3000


class UnreadableTableError(DrodError):
    """The file cannot be read in its own format, so there is no telling whether it holds labels."""


class Text(NamedTuple):
    text: str
    is_unicode: bool
    """If not, it was read as Windows-1252, which is a guess."""


def require_small(path: Path, size: int = 0, lines: int = 0, columns: int = 0) -> None:
    """Raise if a table of `size` bytes, or of so many `lines` and `columns`, is past a limit."""
    limits = {
        f"{MAX_TEXT_BYTES >> 20} MB": size > MAX_TEXT_BYTES,
        f"{MAX_COLUMNS:,} columns": columns > MAX_COLUMNS,
        f"{MAX_CELLS:,} cells": lines * columns > MAX_CELLS,
    }
    for limit, is_past in limits.items():
        if is_past:
            raise UnreadableTableError(f"{path} has over {limit}, the limit for a table. Use a part of it.")
    try:
        needed = max(_MEMORY_PER_BYTE * size, _MEMORY_PER_LINE * lines)
        machine.require_memory(needed, f"Reading the table {path}", "Use a part of it.")
    except DrodError as error:
        raise UnreadableTableError(str(error)) from error


def read_text(path: Path) -> Text:
    from bs4.dammit import UnicodeDammit

    try:
        if not (size := path.stat().st_size):
            raise UnreadableTableError(f"{path} is empty. Save it again.")
        require_small(path, size)
        decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    except OSError as error:
        raise UnreadableTableError(f"Cannot read {path}: {error.strerror}.") from error
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    is_expected = encoding.startswith(("utf", "windows-1252")) and not decoded.contains_replacement_characters
    if "\0" in text or not is_expected:
        raise UnreadableTableError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8."
        )
    return Text(text, encoding.startswith("utf"))
