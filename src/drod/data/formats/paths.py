"""Finds the files that a table names: by a path from any operating system or machine, a URL, or an id."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import takewhile
from operator import eq
from pathlib import Path
from urllib.parse import unquote

from drod.data.file_tree import IMAGE_SUFFIX, scan
from drod.data.formats.folder_names import is_for_masks
from drod.data.names import Role, folded, role_in_any_spelling, tidy

_SUFFIX = re.compile(f"{IMAGE_SUFFIX}$")
# Label Studio puts eight hexadecimal digits before the name of each uploaded file.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_FOLDERS_OF_TABLES = re.compile(
    r"annotations?|labels?|meta(data)?|lists?|splits?|csvs?|tables?|exports?", re.I
)


class ImageIndex:
    """The images of a tree, by their names without suffix, letter case or leading zeros."""

    def __init__(self, images: Callable[[], Sequence[Path]]) -> None:
        self._images = images

    @classmethod
    def around(cls, table: Path) -> "ImageIndex":
        """The images in a table's folder, or beside it if it is a folder of tables. Listed on first use."""
        folder = table.parent
        if _FOLDERS_OF_TABLES.fullmatch(folder.absolute().name):
            folder = folder.parent if folder.name else folder.absolute().parent
        return cls(lambda: scan(folder).all_images())

    @cached_property
    def by_id(self) -> dict[str, list[Path]]:
        by_id = defaultdict(list)
        for path in self._images():
            by_id[_id(path.name)].append(path)
        return by_id

    @cached_property
    def folders(self) -> dict[Path, tuple[tuple[str, ...], Role | None]]:
        """Each folder of images, with the names along its path and the split that they mention."""
        parents = {path.parent for paths in self.by_id.values() for path in paths}
        root = Path(os.path.commonpath(parents)) if parents else Path()
        return {
            parent: (tuple(map(_folded, parent.parts)), role_in_any_spelling(str(parent.relative_to(root))))
            for parent in parents
        }

    @cached_property
    def folder_names(self) -> set[str]:
        return {names[-1] for names, _ in self.folders.values() if names}

    @cached_property
    def roles(self) -> set[Role | None]:
        return {role for _, role in self.folders.values()}


class PathResolver:
    """Finds files from the folder `base`, and failing that in `index`."""

    def __init__(self, base: Path, index: ImageIndex | None = None) -> None:
        self._base = base
        self._index = index or ImageIndex(list)
        self._listings: dict[Path, dict[str, list[Path]]] = {}

    def find(self, written: str, role: Role | None = None, label: str = "") -> list[Path]:
        """The files that a row can mean, which is one unless it is ambiguous or the file is missing."""
        if not written:
            return []
        if path := self.find_as_written(written):
            return [path]
        for text in dict.fromkeys([written, unquote(written.rpartition("?d=")[2].partition("?")[0])]):
            *folders, name = map(_folded, text.replace("\\", "/").split("/"))
            for spelling in dict.fromkeys([name, _UPLOAD_PREFIX.sub("", name)]):
                if found := self._index.by_id.get(_id(spelling)):
                    return self._likeliest(found, folders, spelling, role, label)
        return []

    def _likeliest(
        self, found: list[Path], folders: list[str], name: str, role: Role | None, label: str
    ) -> list[Path]:
        index = self._index
        # A missing file must not be replaced by its namesake in another class's or split's folder.
        if folders and folders[-1] in index.folder_names:
            found = [path for path in found if _folded(path.parent.name) == folders[-1]]
        elif role and role != "val" and role in index.roles:
            found = [path for path in found if index.folders[path.parent][1] in (role, "val", None)]
        if len(found) < 2:
            return found

        def likelihood(path: Path) -> tuple[int, ...]:
            names, its_role = index.folders[path.parent]
            own = _folded(path.name)
            return (
                sum(takewhile(bool, map(eq, reversed(names), reversed(folders)))),
                path.is_relative_to(self._base),
                its_role == (role or "train"),
                its_role == "train" and role == "val",
                path.parent == self._base,
                folded(_folded(path.parent.name)) == folded(label.casefold()),
                not is_for_masks(path.parent.name),
                own == name,
                _SUFFIX.sub("", own) == _SUFFIX.sub("", name),
            )

        scores = list(map(likelihood, found))
        best = max(scores)
        return [path for path, score in zip(found, scores, strict=True) if score == best]

    def find_as_written(self, written: str) -> Path | None:
        """Ignores backslashes, letter case and Unicode normal form, as long as only one file matches."""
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


def _id(name: str) -> str:
    stem = _SUFFIX.sub("", _folded(name)).removesuffix(".0")
    # Uploading turns `my photo (2)` into `my_photo_2`.
    return re.sub(r"(?<![0-9])0+(?=[0-9])", "", re.sub(r" \((\w+)\)", r"_\1", stem).replace(" ", "_"))


def _folded(name: str) -> str:
    return tidy(name).casefold()


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except (OSError, ValueError):  # such as a name that is too long
        return False
