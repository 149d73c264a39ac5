"""Follows a folder of class folders, and reads each photo once it has stopped changing."""

import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod.data import file_tree, pixels
from drod.data.dataset import RECORD, Images, Records
from drod.data.decode import quiet_pillow
from drod.data.formats import folder_names
from drod.data.names import ROLES, from_file_name
from drod.frozen.features import digests
from drod.settings.data import DataSettings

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


class _Listed(NamedTuple):
    stamp: str
    label: str
    split: str
    """`train` or `test` if the folder says which, and else empty."""


def pixel_key(square: Images) -> bytes:
    return digests(square[np.newaxis]).tobytes()


def read_photo(path: Path, settings: DataSettings) -> Photo | None:
    """None for a file that is damaged or cut short."""
    try:
        with quiet_pillow():
            square, fields = pixels.decode(
                path, settings.image_size, settings.resize, settings.intensity_range
            )
    except pixels.UnreadableError:
        return None
    record = np.array([fields], RECORD)
    return None if record["fault"].any() else Photo(pixel_key(square), square, record)


class Scanner:
    """Keeps the table `files` in step with the folder."""

    def __init__(
        self, settings: DataSettings, root: Path, display: Display, clock: Callable[[], float]
    ) -> None:
        self._settings, self._root, self._display, self._clock = settings, root, display, clock
        self._changing: dict[bytes, tuple[_Listed, float]] = {}
        """Each file that is not in the table, and since when it has stayed as it is."""
        self._warnings: dict[str, str] = {}
        self._due = 0.0
        self.passed_over = 0
        """The files outside a class's folder, or 1 while the folder cannot be listed."""

    @property
    def arriving(self) -> int:
        return len(self._changing)

    def is_due(self) -> bool:
        return self._clock() >= self._due

    def scan(self, database: sqlite3.Connection) -> None:
        start = self._clock()
        try:
            listed = self._list()
        except DrodError as error:  # a disk may be unmounted, or a folder moved while it is listed
            self.warn("listing", f"{error} Until then, no new photo is seen.")
            self._due, self.passed_over = start + SECONDS_TO_SETTLE, 1
            return
        self.warn("listing", "")
        now = self._clock()
        with database:
            for path, *known in database.execute("SELECT path, stamp, label, split FROM files").fetchall():
                if listed.get(path) == tuple(known):
                    del listed[path]
                else:
                    database.execute("DELETE FROM files WHERE path = ?", (path,))
            seen = {path: self._changing.get(path, (None, now)) for path in listed}
            self._changing = {
                path: (file, seen[path][1] if seen[path][0] == file else now) for path, file in listed.items()
            }
            for path, (file, since) in list(self._changing.items()):
                if now - since >= SECONDS_TO_SETTLE and self._clock() - now < _SECONDS_OF_READING:
                    self._read(database, path, file)
        self._due = now + max(SECONDS_TO_SETTLE, (now - start) / _SHARE_FOR_LISTING)

    def path_of(self, stored: bytes) -> Path:
        return self._root / os.fsdecode(stored)

    def warn(self, topic: str, text: str) -> None:
        """Each warning is given once, and again if it changes."""
        if text and text != self._warnings.get(topic):
            self._display.warn(text)
        self._warnings[topic] = text

    def _read(self, database: sqlite3.Connection, path: bytes, file: _Listed) -> None:
        photo = read_photo(self.path_of(path), self._settings)
        row = (path, *file, photo.key if photo else None, time.time())
        database.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?)", row)
        del self._changing[path]

    def _list(self) -> dict[bytes, _Listed]:
        tree, listed = file_tree.scan(self._root), {}
        splits = {
            folder: "train" if role == "train" else "test"
            for folder in tree.subfolders
            # Without folders inside it, `train` is a class.
            if (role := ROLES.get(folder.path.name.casefold())) and folder.subfolders and not folder.images
        }
        is_split = "test" in splits.values()
        classes = [(folder, "") for folder in tree.subfolders if folder not in splits]
        classes += [
            (one, split if is_split else "") for top, split in splits.items() for one in top.subfolders
        ]
        unlabelled = list(tree.images)
        for folder, split in classes:
            if not self._is_class(label := from_file_name(folder.path.name)):
                unlabelled += folder.all_images()
                continue
            start = len(os.fsencode(folder.path)) - len(os.fsencode(folder.path.relative_to(self._root)))
            for path in folder.all_images():
                with suppress(OSError):  # it has just been moved
                    status = path.stat()
                    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
                    listed[os.fsencode(path)[start:]] = _Listed(stamp, label, split)
        self.passed_over = len(unlabelled)
        names = listing(path.relative_to(self._root) for path in unlabelled)
        hint = "If their folder is a class, set data.layout=folders."
        self.warn(
            "labels", names and f"These photos wait until they are in a class's folder: {names}. {hint}"
        )
        return listed

    def _is_class(self, name: str) -> bool:
        """Not `unsorted`, `images` or `2024-05`, unless the user says so."""
        checks = (folder_names.is_unlabelled, folder_names.is_generic, folder_names.is_batch)
        is_plain = name.isdecimal() or name.casefold() == "train"
        return is_plain or self._settings.layout == "folders" or not any(check(name) for check in checks)
