"""Follows a folder of class folders, and reads each photo once it has stopped changing."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from drod._utils.database import Database
from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod.data import file_tree, pixels
from drod.data.catalog import image_files
from drod.data.checks.discarded import discarded_warnings
from drod.data.checks.signal import flip_warnings, mirror_names
from drod.data.dataset import RECORD, Images, Records
from drod.data.decode import quiet_pillow
from drod.data.digests import digests
from drod.data.formats.folder_paths import by_listed_classes, by_top_folders
from drod.data.formats.levels import doubt_of_level
from drod.data.formats.masks import set_masks_aside
from drod.settings.data import DataSettings

FolderFault = Literal["", "unreadable", "empty"]

SECONDS_TO_SETTLE = 3.0

_SECONDS_OF_READING = 20.0
# Listing a large folder takes a while, and gets only this share of the time.
_SHARE_FOR_LISTING = 0.05


class Photo(NamedTuple):
    key: bytes
    pixels: Images
    """[S, S, 3]"""
    record: Records
    """[1]"""


class File(NamedTuple):
    """A photo in the folder, of which there may be several copies."""

    label: str
    split: str
    """`train` or `test` if the folder says which, and else empty."""

    path: bytes
    since: float
    is_ambiguous: bool
    """Whether two classes have a copy."""


class _Listed(NamedTuple):
    stamp: str
    label: str
    split: str


def read_files(database: Database, class_of: Callable[[str], str | None]) -> dict[bytes, File]:
    """The photos as last scanned, by key. `class_of` takes a folder's name."""
    files: dict[bytes, File] = {}
    query = "SELECT key, label, split, path, since FROM files WHERE key IS NOT NULL ORDER BY path"
    for key, label, split, path, since in database.execute(query):
        if first := files.get(key):
            is_ambiguous = first.is_ambiguous or class_of(first.label) != class_of(label)
            files[key] = File(first.label, max(split, first.split), first.path, first.since, is_ambiguous)
        else:
            files[key] = File(label, split, path, since, is_ambiguous=False)
    return files


def pixel_key(square: Images) -> bytes:
    return digests(square[np.newaxis]).tobytes()


def read_photo(path: Path, settings: DataSettings) -> Photo | None:
    """None for a file that is damaged, cut short, or too large for this machine."""
    try:
        with quiet_pillow():
            square, fields = pixels.decode(
                path, settings.image_size, settings.resize, settings.intensity_range
            )
    except (pixels.UnreadableError, MemoryError):
        return None
    record = np.array([fields], RECORD)
    return None if record["fault"].any() else Photo(pixel_key(square), square, record)


class Scanner:
    """Keeps the table `files` in step with the folder."""

    def __init__(
        self, settings: DataSettings, root: Path, display: Display, clock: Callable[[], float]
    ) -> None:
        self._settings = settings
        self._root = root
        self._display = display
        self._clock = clock
        self._changing: dict[bytes, tuple[_Listed, float]] = {}
        """Each file that is not in the table, and since when it has stayed as it is."""
        self._warnings: dict[str, str] = {}
        self._due = 0.0
        self._is_level_in_doubt = False
        self.listed_classes: Sequence[str] = ()
        """Under `privacy.epsilon`, the only names that make a folder a class."""

        self.passed_over = 0
        """The files outside a class's folder."""

        self.fault: FolderFault = ""

    @property
    def arriving(self) -> int:
        return len(self._changing)

    def is_due(self) -> bool:
        return self._clock() >= self._due

    def scan(self, database: Database) -> bool:
        """Returns whether the table has changed."""
        start = self._clock()
        try:
            listed = self._list()
        except DrodError as error:  # a disk may be unmounted, or a folder moved while it is listed
            self.warn("listing", f"{error} Until then, no new photo is seen.")
            self._due = start + SECONDS_TO_SETTLE
            self.fault = "unreadable"
            return False
        self.warn("listing", "")
        now = self._clock()
        gone = []
        for path, *known in database.execute("SELECT path, stamp, label, split FROM files").fetchall():
            if listed.get(path) == tuple(known):
                del listed[path]
            else:
                gone.append(path)
        if self._is_level_in_doubt:
            listed = {}
        seen = {path: self._changing.get(path, (None, now)) for path in listed}
        self._changing = {
            path: (file, seen[path][1] if seen[path][0] == file else now) for path, file in listed.items()
        }
        rows = [
            self._read(path, file)
            for path, (file, since) in list(self._changing.items())
            if now - since >= SECONDS_TO_SETTLE and self._clock() - now < _SECONDS_OF_READING
        ]
        for warning in discarded_warnings([self.path_of(path) for path, *_ in rows]):
            self.warn(warning, warning)
        if gone or rows:
            with database.transaction():
                for path in gone:
                    database.execute("DELETE FROM files WHERE path = ?", (path,))
                for row in rows:
                    database.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?)", row)
        self._due = now + max(SECONDS_TO_SETTLE, (now - start) / _SHARE_FOR_LISTING)
        return bool(gone or rows)

    def path_of(self, stored: bytes) -> Path:
        return self._root / os.fsdecode(stored)

    def read(self, stored: bytes) -> Photo | None:
        """The photo at a path from the table `files`, as it is now."""
        return read_photo(self.path_of(stored), self._settings)

    def warn(self, topic: str, text: str) -> None:
        """Each warning is given once, and again if it changes."""
        if text and text != self._warnings.get(topic):
            self._display.warn(text)
        self._warnings[topic] = text

    def _read(self, path: bytes, file: _Listed) -> tuple[bytes, *tuple[object, ...]]:
        """Its row in the table."""
        del self._changing[path]
        photo = self.read(path)
        return path, *file, photo.key if photo else None, time.time()

    def _list(self) -> dict[bytes, _Listed]:
        tree = file_tree.scan(self._root, skips_thumbnails=False)
        self.fault = "" if tree.subfolders or tree.images or tree.other_files else "empty"
        if self.listed_classes:
            places = by_listed_classes(tree, self.listed_classes)
            hint = "If privacy.classes lacks their class, they wait until the server lists it."
        else:
            if self._settings.reader > 1:
                set_masks_aside(tree)
            places = by_top_folders(tree, self._settings)
            hint = "If their folder is a class, set data.layout=folders."
        listed = {}
        unlabelled = []
        for folder, place in places.items():
            if not place:
                unlabelled += folder.images
                continue
            start = len(os.fsencode(folder.path)) - len(os.fsencode(folder.path.relative_to(self._root)))
            # With noise, no photo may decide whether another counts.
            images = (
                folder.images if self.listed_classes else file_tree.without_marked_thumbnails(folder.images)
            )
            for path in images:
                with suppress(OSError):  # it has just been moved
                    status = path.stat()
                    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
                    listed[os.fsencode(path)[start:]] = _Listed(stamp, place.label, place.split)
        self.passed_over = len(unlabelled)
        names = listing(path.relative_to(self._root) for path in unlabelled)
        self.warn(
            "labels", names and f"These photos wait until they are in a class's folder: {names}. {hint}"
        )
        if not self.listed_classes:
            self._check_classes(listed)
        return listed

    def _check_classes(self, listed: dict[bytes, _Listed]) -> None:
        """A service cannot stop to ask, so new photos wait while the level of the classes is in doubt."""
        settings, labels = self._settings, [file.label for file in listed.values()]
        doubt = None
        if settings.reader > 1 and settings.layout != "folders" and not settings.class_level:
            doubt = doubt_of_level(image_files(list(map(self.path_of, listed)), labels), self._root)
        self._is_level_in_doubt = bool(doubt)
        hint = "New photos wait until you restart with --set data.class_level=1 for the outer, or 2 or more."
        self.warn("level", f"{doubt} {hint}" if doubt else "")
        self.warn("flips", "".join(flip_warnings(mirror_names(set(labels)))) if settings.flip else "")
