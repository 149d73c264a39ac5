"""Normalising, sorting and hashing the names of classes, clients and splits."""

import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Role = Literal["train", "test", "val"]

_SPELLINGS: dict[Role, tuple[str, ...]] = {
    "train": ("train", "training"),
    "test": ("test", "testing", "t10k"),
    "val": ("val", "valid", "validation", "dev", "eval"),
}
ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}


def tidy(name: str) -> str:
    """Compose accents, which macOS stores apart from their letters, and trim stray spaces."""
    return unicodedata.normalize("NFC", name).strip()


def from_file_name(name: str) -> str:
    """A folder's name as a class name. Bytes that are not UTF-8 are spelled out, so that JSON can hold it."""
    return tidy(os.fsencode(name).decode(errors="backslashreplace")) or repr(name)


def folder_path(folder: Path, root: Path) -> list[str]:
    """The names of the folders from below `root` down to `folder`. None if it lies elsewhere."""
    return list(map(from_file_name, folder.relative_to(root).parts)) if folder.is_relative_to(root) else []


def letters(name: str) -> str:
    """Lower-case letters and digits only: `Client ID` and `client_id` both give `clientid`."""
    return "".join(words(tidy(name)))


def known_spellings(names: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Map each name to the only `known` one that it can mean: `Cat` to `cat` and `7` to `007`."""
    distinct = set(known)
    counts = Counter(map(folded, distinct))
    only = {folded(name): name for name in distinct if counts[folded(name)] == 1}
    return {name: only.get(folded(name), name) for name in names}


def one_spelling(names: Sequence[str]) -> dict[str, str]:
    """Map each name to the commonest of those that differ from it only in case or leading zeros."""
    counts = Counter(names)
    commonest = {folded(name): name for name in sorted(counts, key=lambda name: (counts[name], name))}
    return {name: commonest[folded(name)] for name in counts}


def folded(name: str) -> str:
    """Without letter case or leading zeros. One letter keeps its case: `A` and `a` can be two classes."""
    if name.isdecimal():
        return name.lstrip("0") or "0"
    return name.casefold() if len(name) > 1 else name


def distinct_spellings(names: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """As `known_spellings`, but names that would become one keep their own spellings."""
    spelled = known_spellings(names, known)
    claims = Counter(spelled.values())
    return {name: agreed if claims[agreed] == 1 else name for name, agreed in spelled.items()}


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())


def role_in(name: str) -> Role | None:
    """The split that a name such as `train-00000-of-00003` or `x_test` mentions. The last mention wins."""
    return next((ROLES[word] for word in reversed(words(name)) if word in ROLES), None)


def role_in_any_spelling(name: str) -> Role | None:
    """As `role_in`, and also for `trainLabels`, `test1` and `trainset`."""
    return role_in(re.sub(r"(?<=[a-z])(?=[A-Z])|[0-9]+|(set|data|images|labels|list)\b", " ", name))


def in_natural_order(names: Iterable[str]) -> tuple[str, ...]:
    """The distinct names, sorted so that 2 comes before 10."""

    def padded(name: str) -> tuple[str, str]:
        return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name), name

    return tuple(sorted(set(names), key=padded))


def key_of(*content: bytes) -> int:
    """A 64-bit hash that is the same on every machine."""
    digest = hashlib.sha256()
    for piece in content:
        digest.update(piece)
    return int.from_bytes(digest.digest()[:8], "little")


def text_keys(names: Iterable[str]) -> NDArray[np.uint64]:
    return np.array([key_of(name.encode(errors="surrogatepass")) for name in names], dtype=np.uint64)


def rows_by_name(rows: np.ndarray, names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """`rows` [len(names), …] in the order of `classes`, with zeros for a class that `names` lacks."""
    spelled, place = known_spellings(names, classes), {name: index for index, name in enumerate(classes)}
    ordered = np.zeros((len(classes), *rows.shape[1:]), rows.dtype)
    for name, row in zip(names, rows, strict=True):
        if spelled[name] in place:
            ordered[place[spelled[name]]] += row
    return ordered
