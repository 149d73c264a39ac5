"""Text files in the encodings that spreadsheets save."""

from pathlib import Path
from typing import NamedTuple

from drod._utils.errors import DrodError

MAX_TEXT_BYTES = 2**29


class UnreadableTableError(DrodError):
    """The file cannot be read in its own format, so there is no telling whether it holds labels."""


class Text(NamedTuple):
    text: str
    is_unicode: bool
    """If not, it was read as Windows-1252, which is a guess."""


def read_text(path: Path) -> Text:
    from bs4.dammit import UnicodeDammit

    try:
        if not (size := path.stat().st_size):
            raise UnreadableTableError(f"{path} is empty. Save it again.")
        if size > MAX_TEXT_BYTES:
            raise UnreadableTableError(
                f"{path} is over {MAX_TEXT_BYTES >> 20} MB, the limit for a table. Use a part of it."
            )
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
