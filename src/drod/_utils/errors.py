"""The exception for users' mistakes, and helpers for its messages."""

import difflib
import unicodedata
from collections.abc import Iterable

_MOST_LISTED = 12
# Embeddings, overrides and isolates. The joiners and marks that ordinary writing needs are not among them.
_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


class DrodError(Exception):
    """An error that the user can fix. The message gives the cause and the fix in a line or two."""


def suggestion(typed: str, valid: Iterable[str]) -> str:
    """Offer the valid name nearest to a mistyped one, or list the valid names if none is near."""
    by_folded = {name.casefold(): name for name in valid}
    if nearest := difflib.get_close_matches(typed.casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[nearest[0]]}?"
    return f"Choose from: {listing(by_folded.values())}."


def printable(text: str) -> str:
    """`text` with control characters escaped, so that users' names cannot steer or reverse a line."""

    def is_control(char: str) -> bool:
        return (
            unicodedata.category(char) in ("Cc", "Cs", "Cn", "Zl", "Zp")
            or unicodedata.bidirectional(char) in _REORDERING
        )

    if text.isprintable():
        return text
    return "".join(ascii(char)[1:-1] if char != "\n" and is_control(char) else char for char in text)


def listing(items: Iterable[object]) -> str:
    """Join items with commas, cutting a long list short so that a message stays readable."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + rest
