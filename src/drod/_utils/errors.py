"""The exception for users' mistakes, and helpers for its messages."""

import difflib
import re
import unicodedata
from collections.abc import Iterable

_MOST_LISTED = 12
_DIGITS = re.compile(r"\d+")
# Embeddings, overrides and isolates. The joiners and marks that ordinary writing needs are not among them.
_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


class DrodError(Exception):
    """An error that the user can fix. The message gives the cause and the fix in a line or two."""

    exit_status = 2


def suggestion(typed: str, valid: Iterable[str]) -> str:
    """Offer the valid name nearest to a mistyped one, or list the valid names if none is near."""
    names = list(dict.fromkeys(valid))
    near = nearest(typed, names)
    return f"Did you mean {near}?" if near else f"Choose from: {listing(names)}."


def nearest(typed: str, valid: Iterable[str]) -> str | None:
    """The one name that `typed` abbreviates, or else one that it misspells. Other digits are neither."""
    typed, by_folded = typed.casefold(), {name.casefold(): name for name in valid}
    longer = [name for name in by_folded if name.startswith(typed)]
    others = [
        name for name in by_folded if name == typed or _DIGITS.sub("#", name) != _DIGITS.sub("#", typed)
    ]
    reordered = [name for name in by_folded if sorted(name) == sorted(typed)]
    misspelt = reordered or difflib.get_close_matches(typed, others, n=1, cutoff=2 / 3)
    found = longer if len(longer) == 1 else misspelt
    return by_folded[found[0]] if found else None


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
    names = [str(item).replace("\n", "\\n") for item in items]
    rest = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + rest
