"""A disk cache of decoded images, keyed by their files' content and read through a memory map."""

import hashlib
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from drod._utils import machine
from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.files import PARTIAL_SUFFIX, replacing, write_text
from drod.data.catalog import MAX_FILE_BYTES, Part
from drod.data.dataset import RECORD, Images, Integers, Keys, Records
from drod.data.decode import Batch, decode_all
from drod.data.digests import as_keys, digests
from drod.data.mapped import CHUNK_BYTES, in_chunks
from drod.data.names import key_of
from drod.settings.data import DataSettings

# Raise this whenever the same files would decode to other pixels.
_VERSION = 3
# A larger copy is worth keeping for the next run.
_LARGEST_TEMPORARY = 256 * 2**20
# The coarsest clock of a common file system. A younger file could change again and keep its time stamps.
_SETTLED_SECONDS = 2.0
_LARGEST_SIDE = 4096


def decoded(part: Part, settings: DataSettings, display: Display, *, to_divide: bool = False) -> Batch:
    """A part's images as [N, S, S, 3] and their records, from the cache or newly decoded.

    With `to_divide`, the disk must also have room for what `gather` will copy, or nothing is decoded.
    """
    count, size, resize, levels = (
        len(part.labels),
        settings.image_size,
        settings.resize,
        settings.intensity_range,
    )
    largest = MAX_FILE_BYTES if part.has_a_file_each else math.inf
    name = _name(_VERSION, content_name(part.files, largest), part.member, size, resize, levels)

    def batches() -> Iterator[Batch]:
        return decode_all(part.pictures(), count, size, resize, display, levels)

    return _stored(name, count, size, RECORD, batches, copies=2 if to_divide else 1)


def gather(pieces: Sequence[tuple[Images, Integers]]) -> Images:
    """Concatenate each piece's `images[indices]`. All but a small result is mapped from a file."""
    shape = pieces[0][0].shape[1:]
    count, image_bytes = sum(len(indices) for _, indices in pieces), math.prod(shape)
    if count * image_bytes <= CHUNK_BYTES:
        return np.concatenate([images[indices] for images, indices in pieces])

    def chunks() -> Iterator[Images]:
        return (chunk for images, indices in pieces for chunk in in_chunks(images, indices))

    if count * image_bytes <= _LARGEST_TEMPORARY:
        return _in_temporary_file(chunks(), (count, *shape))
    # The pixels themselves name the entry, which has no use for records.
    digest = hashlib.sha256()
    for chunk in chunks():
        digest.update(chunk.tobytes())
    blank = np.dtype("V1")

    def batches() -> Iterator[Batch]:
        return (Batch(chunk, np.zeros(len(chunk), blank)) for chunk in chunks())

    return _stored(_name(_VERSION, digest.hexdigest()), count, shape[0], blank, batches).images


def remembered(
    inputs: Sequence[np.ndarray], count: int, record: np.dtype[np.void], compute: Callable[[], Records]
) -> Records:
    """The `count` records that `compute` makes of `inputs`, from the cache if it has been called before."""
    path = _folder() / f"{_name(_VERSION, record, key_of(*(array.tobytes() for array in inputs)))}.records"
    with suppress(OSError):
        if _has_size(path, count * record.itemsize):
            return np.fromfile(path, record)
    records = compute()
    with suppress(DrodError), replacing(path) as partial:  # it only saves time
        partial.write_bytes(records.tobytes())
    return records


def forget_decoded(images: Images, keys: Keys) -> None:
    """Delete each entry that has one of `images` [N, S, S, 3], at any size. `keys` are their records' own."""
    for path in _folder().glob("*.pixels"):
        with suppress(OSError, ValueError):  # another process has deleted it, or it is empty
            if _holds_any(path, images, keys):
                path.unlink()


def _holds_any(path: Path, images: Images, keys: Keys) -> bool:
    """An entry has no header, so each size of image that its length allows is tried."""
    size = path.stat().st_size
    for side in range(1, _LARGEST_SIDE + 1):
        count, rest = divmod(size, 3 * side**2 + RECORD.itemsize)
        if not rest and np.isin(np.memmap(path, RECORD, "r", 3 * side**2 * count, count)["key"], keys).any():
            return True
    count, rest = divmod(size, images[0].size + 1)  # `gather` keeps no records
    if rest:
        return False
    gathered = np.asarray(np.memmap(path, np.uint8, "r", shape=(count, *images.shape[1:])))
    return not set(as_keys(digests(images))).isdisjoint(as_keys(digests(gathered)))


def require_room(folder: Path, needed: int, what: str, hint: str) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise DrodError(f"{what} need {decimal(needed)}, and {folder} has {decimal(free)} free. {hint}")


def _folder() -> Path:
    return machine.cache_folder() / "images"


def _name(*ingredients: object) -> str:
    return hashlib.sha256(ascii(ingredients).encode()).hexdigest()[:32]


def content_name(files: Sequence[Path], largest: float = math.inf) -> str:
    """Hash the files' bytes, or recall that hash if no file has been touched since it was made.

    A file of over `largest` bytes is not read.
    """
    stamps, newest = hashlib.sha256(), 0.0
    for path in files:
        stamps.update(os.fsencode(path) + b"\0")
        with suppress(OSError):
            stat = path.stat()
            stamp = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            stamps.update(ascii(stamp).encode())
            newest = max(newest, stat.st_mtime, stat.st_ctime)
    memo = _folder() / f"{stamps.hexdigest()[:32]}.name"
    with suppress(OSError, ValueError):
        if name := memo.read_text(encoding="ascii"):
            return name
    settled = time.time() - newest > _SETTLED_SECONDS
    content = hashlib.sha256()
    for path in files:
        digest = _file_digest(path, largest)
        settled &= bool(digest)
        content.update(digest or bytes(32))
    if settled:
        with suppress(DrodError):  # the memo only saves time
            write_text(memo, content.hexdigest())
    return content.hexdigest()


def _file_digest(path: Path, largest: float) -> bytes | None:
    """None for a file that is too large or cannot be opened, which decoding will report."""
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= largest:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    return None


def _stored(
    name: str,
    count: int,
    size: int,
    record: np.dtype[np.void],
    batches: Callable[[], Iterable[Batch]],
    copies: int = 1,
) -> Batch:
    """Open an entry, creating it if needed. It is one headerless file: all the pixels, then the records."""
    from filelock import FileLock

    path = _folder() / f"{name}.pixels"
    pixel_bytes = count * size * size * 3
    total_bytes = pixel_bytes + record.itemsize * count
    try:
        if not _has_size(path, total_bytes):
            path.parent.mkdir(parents=True, exist_ok=True)
            # The jobs of a sweep start together: one decodes, and the others wait for its result.
            with FileLock(path.with_suffix(".lock")):
                if not _has_size(path, total_bytes):
                    _create(path, pixel_bytes, copies * total_bytes, batches())
        images = np.memmap(path, np.uint8, "r", shape=(count, size, size, 3))
        return Batch(np.asarray(images), np.asarray(np.memmap(path, record, "r", pixel_bytes, count)))
    except OSError as error:
        raise _unusable(error) from error


def _in_temporary_file(chunks: Iterable[Images], shape: tuple[int, ...]) -> Images:
    """The file has no name, and is gone when the result is."""
    try:
        _folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=_folder()) as file:
            file.writelines(chunk.data for chunk in chunks)
            file.flush()
            return np.asarray(np.memmap(file, np.uint8, "r", shape=shape))
    except OSError as error:
        raise _unusable(error) from error


def _unusable(error: OSError) -> DrodError:
    return DrodError(
        f"Cannot use the cache in {_folder()}: {error.strerror}. Set DROD_CACHE to another folder."
    )


def _has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def _create(path: Path, pixel_bytes: int, room_needed: int, batches: Iterable[Batch]) -> None:
    for abandoned in path.parent.glob(f".{path.name}.*{PARTIAL_SUFFIX}"):
        abandoned.unlink()
    hint = "Lower data.image_size, or set DROD_CACHE to a larger disk."
    require_room(path.parent, room_needed, "The decoded images", hint)
    # Plain writes, because a full disk under a writable memory map kills the process.
    with replacing(path) as partial, partial.open("wb") as pixels, partial.open("rb+") as records:
        records.seek(pixel_bytes)
        for batch in batches:
            pixels.write(batch.images.tobytes())
            records.write(batch.records.tobytes())
        if pixels.tell() != pixel_bytes:
            raise DrodError("The data changed while it was being read. Run the same command again.")
