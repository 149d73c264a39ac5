"""Images to features through ONNX Runtime, with a cache on disk that finds them again by content."""

import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter

from drod._utils import machine
from drod._utils.database import Database
from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.files import make_folder, replacing, sync
from drod._utils.onnx_session import FEATURES, INPUT, open_session
from drod.data.dataset import Images, Integers
from drod.data.digests import Digests, as_keys, digests
from drod.data.mapped import release
from drod.runs.model import as_input
from drod.settings import Settings

STEPS = 2**14
"""Features are whole multiples of 1 / STEPS, so that their sums in float64 are exact in any order."""

Features = NDArray[np.int16]
"""[N, D] in units of 1 / STEPS. Each encoder's block has length 1, and the smallest tier's comes first."""
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]

_BATCH = 4
_IMAGES_PER_COMMIT = 64
_KEYS_PER_QUERY = 512
_FEWEST_FOR_PROGRESS = 100


@dataclass(frozen=True)
class Encoder:
    """An ONNX file from images at the run's size to one block of features."""

    name: str
    sha256: Sha256
    source_sha256: Sha256
    """Of the file that it was made from, before the resizing was added."""
    features: int
    params: int
    macs: int
    file_bytes: int
    licence: str = ""


ENCODERS = TypeAdapter(tuple[Encoder, ...])
"""Turns a run's encoders into JSON, and back."""


def thread_count(settings: Settings) -> int:
    return machine.usable_cores() if settings.runtime.cores == "auto" else settings.runtime.cores


def encoder_file(folder: Path, encoder: Encoder) -> Path:
    return folder / f"{encoder.sha256[:32]}.onnx"


def read_encoder(folder: Path, encoder: Encoder) -> bytes:
    path = encoder_file(folder, encoder)
    hint = "Restore it from a copy."
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DrodError(
            f"Cannot read {path}, the encoder {encoder.name}: {error.strerror}. {hint}"
        ) from error
    if hashlib.sha256(content).hexdigest() != encoder.sha256:
        raise DrodError(f"{path} is not the file of {encoder.name} that this run began with. {hint}")
    return content


def keep_encoder(source: Path, target: Path, encoder: Encoder) -> None:
    """Put the encoder's file from the folder `source` in the folder `target` too."""
    if (path := encoder_file(target, encoder)).is_file():
        return
    content = read_encoder(source, encoder)
    try:  # these files are never changed in place, so all the runs on a disk can share one copy
        make_folder(target)
        path.hardlink_to(encoder_file(source, encoder))
        sync(target)
    except OSError:
        with replacing(path) as partial:
            partial.write_bytes(content)


def tier_widths(encoders: Sequence[Encoder]) -> list[int]:
    """How many features each tier has: its own encoder's and all smaller ones'. Largest tier first."""
    return [sum(encoder.features for encoder in encoders[tier:]) for tier in range(len(encoders))]


def encoders_for(encoders: Sequence[Encoder], width: int) -> list[Encoder]:
    """Those that give the first `width` features, in the features' order: the smallest tier's first."""
    return list(encoders[tier_widths(encoders).index(width) :])[::-1]


@dataclass
class Extractor:
    """Runs `encoders`, which come largest tier first. A file is read only if an image is not in the cache."""

    encoders: Sequence[Encoder]
    folder: Path
    """Holds each encoder's file, named by its hash."""
    threads: int
    one_by_one: bool = False
    """Whether each image is run by itself, so that no encoder can let it change another's features."""
    _sessions: dict[str, Any] = field(default_factory=dict)

    def features(self, width: int, images: Images, rows: Integers, keys: Digests) -> Features:
        """[len(rows), width] for `images[rows]`, whose `digests` are `keys`.

        The row is 0 for an image on which an encoder fails.
        """
        blocks = [self._cached(encoder, images, rows, keys) for encoder in encoders_for(self.encoders, width)]
        features = np.hstack(blocks)
        features[~np.all([block.any(axis=1) for block in blocks], axis=0)] = 0
        return features

    def features_of(self, width: int, images: Images) -> Features:
        """The same for all of `images`."""
        return self.features(width, images, np.arange(len(images)), digests(images))

    def uncached(self, width: int, inputs: NDArray[np.float32]) -> Features:
        """The same for images that are not expected again, given `as_input`."""
        return np.hstack([self._run(encoder, inputs) for encoder in encoders_for(self.encoders, width)])

    def fill_cache(
        self, encoder: Encoder, images: Images, rows: Integers, keys: Digests, display: Display
    ) -> None:
        """Run `encoder` on those of `images[rows]` that the cache lacks. What is done survives a crash."""
        with self._cache(encoder) as cache:
            missing = [place for place, found in enumerate(_look_up(cache, "1", keys)) if found is None]
            failures = 0
            shown = display if len(missing) >= _FEWEST_FOR_PROGRESS else Display()
            with shown.progress(f"Running {Path(encoder.name).name}", len(missing)) as advance:
                for start in range(0, len(missing), _IMAGES_PER_COMMIT):
                    some = missing[start : start + _IMAGES_PER_COMMIT]
                    entries = []
                    for batch in (some[first : first + _BATCH] for first in range(0, len(some), _BATCH)):
                        inputs = as_input(images[rows[batch]])
                        release(images)  # Linux may map megabytes around each image that is read
                        found = self._run(encoder, inputs).astype("<i2")
                        failures += int((~found.any(axis=1)).sum())
                        for key, features in zip(keys[batch], found, strict=True):
                            entries.append((key.tobytes(), features.tobytes()))
                            advance("")
                    with cache.transaction():
                        for entry in entries:
                            cache.execute("INSERT OR IGNORE INTO features VALUES (?, ?)", entry)
        if failures:
            display.warn(f"{encoder.name} gives no usable features for {failures:,} of the images.")

    def _cached(self, encoder: Encoder, images: Images, rows: Integers, keys: Digests) -> Features:
        with self._cache(encoder) as cache:
            if None not in (stored := list(_look_up(cache, "value", keys))):
                return _parsed(stored, encoder.features)
        self.fill_cache(encoder, images, rows, keys, Display())
        return self._cached(encoder, images, rows, keys)

    def _run(self, encoder: Encoder, inputs: NDArray[np.float32]) -> Features:
        """A row is 0 where the encoder's values are not finite."""
        if encoder.sha256 not in self._sessions:
            self._sessions[encoder.sha256] = open_session(read_encoder(self.folder, encoder), self.threads)
        if len(inputs) == 1 or not self.one_by_one:
            (output,) = self._sessions[encoder.sha256].run([FEATURES], {INPUT: inputs})
            if np.isfinite(output).all():
                return np.asarray(output, np.int16)
        if len(inputs) == 1:
            return np.zeros((1, encoder.features), np.int16)
        return np.concatenate([self._run(encoder, image[np.newaxis]) for image in inputs])

    def _cache(self, encoder: Encoder) -> AbstractContextManager[Database]:
        """One database for each encoder file, which several processes may fill at once."""
        kind = "-one-by-one" if self.one_by_one else ""
        return _open_cache(_cache_folder() / f"{encoder.sha256[:32]}{kind}.sqlite")


def forget_features(keys: Sequence[bytes]) -> None:
    """Delete those images from the cache of every encoder."""
    for path in _cache_folder().glob("*.sqlite"):
        with _open_cache(path) as cache, cache.transaction():
            for key in keys:
                cache.execute("DELETE FROM features WHERE key = ?", (key,))


def _cache_folder() -> Path:
    return machine.cache_folder() / "features"


@contextmanager
def _open_cache(path: Path) -> Iterator[Database]:
    try:
        with closing(Database(path, Display())) as cache:
            cache.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)")
            yield cache
    except sqlite3.Error as error:
        raise DrodError(
            f"Cannot use the cache {path}: {error}. Delete that file, or set DROD_CACHE to another folder."
        ) from error


def _look_up(cache: Database, column: str, keys: Digests) -> Iterator[Any]:
    """That column for each of `keys`, or None. Each query locks the file, so one asks for many."""
    for start in range(0, len(keys), _KEYS_PER_QUERY):
        some = as_keys(keys[start : start + _KEYS_PER_QUERY])
        query = f"SELECT key, IFNULL({column}, 0) FROM features WHERE key IN ({', '.join('?' * len(some))})"
        yield from map(dict(cache.execute(query, some).fetchall()).get, some)


def _parsed(entries: Sequence[bytes], width: int) -> Features:
    """SQLite does not check what its pages hold, but each block has length 1, or 0, up to its rounding."""
    if all(isinstance(entry, bytes) and len(entry) == 2 * width for entry in entries):
        features = np.frombuffer(b"".join(entries), "<i2").reshape(-1, width)
        lengths = np.linalg.norm(features.astype(np.float32), axis=1)
        if ((np.abs(lengths - STEPS) <= width**0.5) | (lengths == 0)).all():
            return features
    raise sqlite3.DatabaseError("an entry is damaged")
