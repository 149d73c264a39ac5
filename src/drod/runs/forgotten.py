"""The photos that `drod forget` is given, and a client's `forgotten.json`, which has their hashes."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod._utils.files import private_lock, read_json, write_private
from drod.data.dataset import Images, Keys
from drod.data.decode import decode_all, is_readable
from drod.data.digests import digests
from drod.data.file_tree import find_images, scan
from drod.settings.data import DataSettings

FORGOTTEN_FILE = "forgotten.json"
FORGOTTEN_FORMAT = 1
_EDITING_SECONDS = 60
_MOST_PIXEL_BYTES = 2**30


class Forgotten(NamedTuple):
    """What `drod.forget` did."""

    photos: int
    """How many different photos it was given."""

    done: tuple[str, ...]
    limits: tuple[str, ...]
    """Sentences on what became of them, and on what it could not reach."""


class GivenPhotos(NamedTuple):
    """N different photos, as a run with some settings sees them."""

    keys: list[bytes]
    images: Images
    signed: Keys
    """[N] hashes of their pixels before resizing."""

    unreadable: list[Path]

    def limits(self) -> tuple[str, ...]:
        unread = f"These files cannot be read, so they were not forgotten: {listing(self.unreadable)}."
        kept = (
            "The files themselves stay, as do backups and exported copies of a model. Delete those yourself."
        )
        return (unread, kept) if self.unreadable else (kept,)


def read_given(paths: Sequence[Path], data: DataSettings) -> GivenPhotos:
    """`paths` are files, or folders of them."""
    if not paths:
        raise DrodError("Name the photos to forget: files, or folders of them.")
    files = [file for path in paths for file in _files_in(path)]
    if len(files) > (most := _MOST_PIXEL_BYTES // (3 * data.image_size**2)):
        raise DrodError(f"These are {len(files):,} photos. Name up to {most:,} at a time.")
    found = {}
    unreadable = []
    batches = decode_all(files, len(files), data.image_size, data.resize, Display(), data.intensity_range)
    decoded = (pair for batch in batches for pair in zip(batch.images, batch.records, strict=True))
    for file, (image, record) in zip(files, decoded, strict=True):
        if is_readable(record):
            found[digests(image[np.newaxis]).tobytes()] = image, record["key"]
        else:
            unreadable.append(file)
    if not found:
        raise DrodError(f"A photo is known by its pixels, and none of these can be read: {listing(paths)}.")
    images, signed = zip(*found.values(), strict=True)
    return GivenPhotos(list(found), np.stack(images), np.array(signed, np.uint64), unreadable)


def _files_in(path: Path) -> list[Path]:
    return scan(path, skips_thumbnails=False).all_images() if path.is_dir() else find_images([path])


class _File(BaseModel):
    format: int = FORGOTTEN_FORMAT
    photos: dict[str, bool] = {}


def read_forgotten(client_folder: Path) -> dict[bytes, bool]:
    """Each photo's hash, with whether it is to leave the model at once, though no total hides it."""
    if not (path := client_folder / FORGOTTEN_FILE).exists():
        return {}
    stored = read_json(path, FORGOTTEN_FORMAT, _File, "Delete it, and a server with --watch restores it.")
    return {bytes.fromhex(key): is_urgent for key, is_urgent in stored.photos.items()}


def add_forgotten(client_folder: Path, keys: Iterable[bytes], is_urgent: bool = False) -> None:
    with private_lock(client_folder / ".forgetting", _EDITING_SECONDS):
        photos = read_forgotten(client_folder)
        photos |= {key: is_urgent or photos.get(key, False) for key in keys}
        stored = _File(photos={key.hex(): photos[key] for key in sorted(photos)})
        write_private(client_folder / FORGOTTEN_FILE, stored.model_dump_json() + "\n")
