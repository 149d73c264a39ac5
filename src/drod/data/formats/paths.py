"""Finds the files that a manifest names, even if it was written on another operating system."""

import os
from pathlib import Path

from drod.data.names import tidy


class PathResolver:
    """Ignores backslashes, letter case and Unicode normal form, as long as only one file matches."""

    def __init__(self, base: Path) -> None:
        self._base = base
        self._listings: dict[Path, dict[str, list[Path]]] = {}

    def find(self, written: str) -> Path | None:
        portable = os.path.expanduser(written.replace("\\", "/"))  # noqa: PTH111 (Path's own can raise)
        for spelling in dict.fromkeys([portable, written]):
            if _is_file(path := self._base / spelling):
                return path
        path = self._base
        for name in Path(portable).parts:
            matches = (
                [path / name] if os.path.lexists(path / name) else self._listing(path).get(_folded(name), [])
            )
            if len(matches) != 1:
                return None
            path = matches[0]
        return path if _is_file(path) else None

    def _listing(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            try:
                for child in folder.iterdir():
                    listing.setdefault(_folded(child.name), []).append(child)
            except OSError:
                return {}
        return self._listings[folder]


def _folded(name: str) -> str:
    return tidy(name).casefold()


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # such as a name that is too long
        return False
