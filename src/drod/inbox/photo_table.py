"""What a client keeps of each photo: its last class, its side of the hold-out, and its pixels or features."""

import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from drod._utils.database import Database
from drod.data.checks.copies import find_copies, is_among
from drod.data.checks.leaks import merged_units
from drod.data.dataset import THUMBNAIL_SIDE, Images, Mask, Records, Seen, Signatures, Split, as_signatures
from drod.data.formats.groups import groups_by_paths
from drod.data.holdout import hold_out_of_update
from drod.data.load import TEST_SHARE
from drod.data.names import text_keys
from drod.inbox.scanner import File, Photo
from drod.settings import Settings
from drod.settings.data import NO_GROUPS

MAX_BATCH_PHOTOS = 20_000
MAX_BATCH_BYTES = 512 * 2**20
# With noise, one more photo must not push another out. The server's copy of more would not fit in a message.
MAX_NOISY_PHOTOS = 80_000


class Entry(NamedTuple):
    label: str
    """The name of its folder, when that was last seen."""

    is_held_out: bool
    is_deleted: bool
    """Whether its file was deleted after it was learnt, which is no correction."""

    is_usable: bool
    has_content: bool


class PhotoTable:
    def __init__(self, database: Database, settings: Settings, read: Callable[[bytes], Photo | None]) -> None:
        """`read` takes a file's path."""
        self._database = database
        self._settings = settings
        self._read = read

    @property
    def room(self) -> int:
        """How many photos one batch can have."""
        if self._settings.privacy.adds_noise:
            return MAX_NOISY_PHOTOS
        return min(MAX_BATCH_PHOTOS, MAX_BATCH_BYTES // (3 * self._settings.data.image_size**2))

    def entries(self) -> dict[bytes, Entry]:
        rows = self._database.execute(
            """SELECT key, label, is_held_out, is_deleted, is_usable,
            EXISTS (SELECT 1 FROM contents WHERE key = photos.key) FROM photos"""
        )
        return {key: Entry(*fields) for key, *fields in rows}

    def take_in(self, files: Mapping[bytes, File], seconds: float) -> None:
        """Keep the pixels of new photos, as many as the time allows, and draw which are held out."""
        end = time.monotonic() + seconds
        adds_noise = self._settings.privacy.adds_noise
        taken = {}
        with self._database.transaction():
            # By key, which is as good as random, so that a batch which is cut short has every class.
            for key, file in sorted(files.items()):
                if photo := self._read_again(key, file):
                    self.keep_pixels(key, photo.pixels)
                    taken[key] = photo.record
                if time.monotonic() > end and not adds_noise:
                    break
            if not taken:
                return
            labels = [files[key].label for key in taken]
            groups_copies = self._settings.data.near_copies == "group" and not adds_noise
            records = np.concatenate(list(taken.values()))
            group_of, sides = self._groups()
            groups = [group_of.get(key, "") for key in taken]
            reader = self._settings.data.reader
            drawn, signatures = draw_held_out(records, labels, groups, self._seen(), groups_copies, reader)
            drawn = np.array([sides.get(group, own) for group, own in zip(groups, drawn, strict=True)])
            for key, label, is_drawn, signature in zip(taken, labels, drawn, signatures, strict=True):
                self._database.execute(
                    "INSERT INTO photos (key, label, is_held_out, signature) VALUES (?, ?, ?, ?)",
                    (key, label, bool(is_drawn) and not adds_noise, signature.tobytes()),
                )

    def note(self, key: bytes, label: str, is_held_out: bool, is_deleted: bool = False) -> None:
        self._database.execute(
            """INSERT INTO photos (key, label, is_held_out, is_deleted) VALUES (:key, :label, :held, :deleted)
            ON CONFLICT DO UPDATE SET label = :label, is_held_out = :held, is_deleted = :deleted""",
            {"key": key, "label": label, "held": is_held_out, "deleted": is_deleted},
        )

    def load(self, key: bytes, file: File | None, width: int | None) -> bool:
        """Whether its pixels or `width` of its features are here. If not, they are read from `file`."""
        query = "SELECT TYPEOF(pixels) = 'blob' OR LENGTH(features) >= 2 * ? FROM contents WHERE key = ?"
        if (found := self._database.execute(query, (width, key)).fetchone()) and found[0]:
            return True
        if file and (photo := self._read_again(key, file)):
            self.keep_pixels(key, photo.pixels)
            return True
        return False

    def keep_pixels(self, key: bytes, pixels: Images) -> None:
        self._database.execute(
            "INSERT INTO contents VALUES (:key, NULL, :pixels) ON CONFLICT DO UPDATE SET pixels = :pixels",
            {"key": key, "pixels": pixels.tobytes()},
        )

    def has_pixels(self, key: bytes) -> bool:
        return self.load(key, None, None)

    def pixels(self, keys: Sequence[bytes]) -> Images:
        side = self._settings.data.image_size
        images = np.empty((len(keys), side, side, 3), np.uint8)
        for image, key in zip(images, keys, strict=True):
            content = self._content("pixels", key).ljust(image.size, b"\0")  # if it was forgotten just now
            image[:] = np.frombuffer(content, np.uint8).reshape(image.shape)
        return images

    def features(self, key: bytes) -> bytes:
        """Empty if it has none yet."""
        return self._content("features", key)

    def replace_pixels(self, features: Mapping[bytes, bytes]) -> None:
        """Features that are here already stay the first ones, since totals may have them to the last bit."""
        with self._database.transaction():
            for key, found in features.items():
                known = self.features(key)
                whole = known + found[len(known) :]
                self._database.execute(
                    "UPDATE contents SET features = ?, pixels = NULL WHERE key = ?", (whole, key)
                )
                self._database.execute("UPDATE photos SET is_usable = ? WHERE key = ?", (any(whole), key))

    def drop_contents(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._database.execute("DELETE FROM contents WHERE key = ?", (key,))

    def drop(self, keys: Collection[bytes]) -> None:
        self.drop_contents(keys)
        for key in keys:
            self._database.execute("DELETE FROM photos WHERE key = ?", (key,))

    def _read_again(self, key: bytes, file: File) -> Photo | None:
        if (photo := self._read(file.path)) and photo.key == key:
            return photo
        self._database.execute("DELETE FROM files WHERE path = ?", (file.path,))  # it has changed
        return None

    def _content(self, column: str, key: bytes) -> bytes:
        found = self._database.execute(f"SELECT {column} FROM contents WHERE key = ?", (key,)).fetchone()
        return bytes(found[0]) if found and found[0] else b""

    def _seen(self) -> Seen:
        query = "SELECT signature FROM photos WHERE is_held_out = ? AND signature IS NOT NULL"
        found = (self._database.execute(query, (held,)) for held in (0, 1))
        return Seen(*(as_signatures(signature for (signature,) in rows) for rows in found))

    def _groups(self) -> tuple[dict[bytes, str], dict[str, bool]]:
        """Each photo's group, such as its patient's folder, and whether each earlier group is held out."""
        data = self._settings.data
        if data.reader == 1 or data.group_column == NO_GROUPS or self._settings.privacy.adds_noise:
            return {}, {}
        query = "SELECT key, path, files.label, is_held_out FROM files LEFT JOIN photos USING (key)"
        rows = self._database.execute(query).fetchall()
        names = groups_by_paths([Path(os.fsdecode(row[1])) for row in rows], [row[2] for row in rows])
        sides: dict[str, bool] = {}
        for name, (*_, is_held_out) in zip(names, rows, strict=True):
            if name and is_held_out is not None:
                sides[name] = sides.get(name, True) and bool(is_held_out)
        return {row[0]: name for row, name in zip(rows, names, strict=True)}, sides


def draw_held_out(
    records: Records,
    labels: Sequence[str],
    groups: Sequence[str],
    seen: Seen,
    groups_copies: bool,
    reader: int,
) -> tuple[Mask, Signatures]:
    """For N photos, whose `groups` may be blank. `seen` has the signatures of the earlier photos.

    A class may be left with no training photo, which the caller mends.
    """
    keys = records["key"].copy()
    classes, numbers = np.unique(labels, return_inverse=True)
    is_comparable = (np.minimum(records["width"], records["height"]) >= THUMBNAIL_SIDE) & groups_copies
    copies = find_copies(
        keys, lambda rows: records["thumbnail"][rows], numbers, classes.tolist(), is_comparable, reader
    )
    units = np.where(list(map(bool, groups)), text_keys(groups), keys)
    split = Split(records["thumbnail"], numbers, keys, groups=merged_units(units, copies.clusters))
    drawn = hold_out_of_update(split, TEST_SHARE, learnt=numbers.tolist())
    trained, scored = (is_among(copies.signatures, earlier) for earlier in seen)
    return (drawn | scored) & ~trained, copies.signatures
