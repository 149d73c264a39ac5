"""A disk cache of decoded images, keyed by their files' content and read through a memory map."""

import hashlib
import math
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from drod._utils import machine
from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.files import PARTIAL_SUFFIX, replacing, write_text
from drod.data.catalog import Part
from drod.data.dataset import Images, Integers, Keys
from drod.data.decode import decode_all

# Raise this whenever the same files would decode to other pixels.
_VERSION = 1
_LARGEST_IN_MEMORY = 256 * 2**20
_CHUNK_BYTES = 16 * 2**20
# The coarsest clock of a common file system. A younger file could change again and keep its time stamps.
_SETTLED_SECONDS = 2.0

Rows = Iterable[tuple[Images, Keys]]


def decoded(
    part: Part, size: int, resize: str, display: Display, *, to_divide: bool = False
) -> tuple[Images, Keys]:
    """A part's images as [N, size, size, 3] and their keys as [N], from the cache or newly decoded.

    With `to_divide`, the disk must also have room for what `gather` will copy, or nothing is decoded.
    """
    count = len(part.labels)

    def rows() -> Rows:
        return (
            (batch.images, batch.keys) for batch in decode_all(part.pictures(), count, size, resize, display)
        )

    name = _name(_VERSION, _content_name(part.files), part.member, size, resize)
    return _stored(name, count, size, rows, copies=2 if to_divide else 1)


def gather(pieces: Sequence[tuple[Images, Integers]]) -> Images:
    """Concatenate each piece's `images[indices]`. A result too large for memory is kept in the cache."""
    shape = pieces[0][0].shape[1:]
    count, image_bytes = sum(len(indices) for _, indices in pieces), math.prod(shape)
    if count * image_bytes <= _LARGEST_IN_MEMORY:
        return np.concatenate([images[indices] for images, indices in pieces])

    def chunks() -> Iterator[Images]:
        length = max(1, _CHUNK_BYTES // image_bytes)
        for images, indices in pieces:
            for start in range(0, len(indices), length):
                yield images[indices[start : start + length]]

    # The pixels themselves name the entry, which has no use for keys.
    digest = hashlib.sha256()
    for chunk in chunks():
        digest.update(chunk.tobytes())

    def rows() -> Rows:
        return ((chunk, np.zeros(len(chunk), np.uint64)) for chunk in chunks())

    return _stored(_name(_VERSION, digest.hexdigest()), count, shape[0], rows)[0]


def _folder() -> Path:
    return machine.cache_folder() / "images"


def _name(*ingredients: object) -> str:
    return hashlib.sha256(ascii(ingredients).encode()).hexdigest()[:32]


def _content_name(files: Sequence[Path]) -> str:
    """Hash the files' bytes, or recall that hash if no file has been touched since it was made."""
    try:
        stamps, newest = hashlib.sha256(), 0.0
        for path in files:
            stat = path.stat()
            stamp = (str(path), stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            stamps.update(ascii(stamp).encode())
            newest = max(newest, stat.st_mtime, stat.st_ctime)
        memo = _folder() / f"{stamps.hexdigest()[:32]}.name"
        with suppress(OSError, ValueError):
            if name := memo.read_text(encoding="ascii"):
                return name
        settled = time.time() - newest > _SETTLED_SECONDS
        content = hashlib.sha256()
        for path in files:
            with path.open("rb") as file:
                content.update(hashlib.file_digest(file, "sha256").digest())
    except OSError as error:
        raise DrodError(f"Cannot read {error.filename}: {error.strerror}. Repair or remove it.") from error
    if settled:
        with suppress(DrodError):  # the memo only saves time
            write_text(memo, content.hexdigest())
    return content.hexdigest()


def _stored(
    name: str, count: int, size: int, rows: Callable[[], Rows], copies: int = 1
) -> tuple[Images, Keys]:
    """Open an entry, creating it if needed. It is one headerless file: all the pixels, then all the keys."""
    path = _folder() / f"{name}.pixels"
    pixel_bytes = count * size * size * 3
    total_bytes = pixel_bytes + 8 * count
    try:
        if not _has_size(path, total_bytes):
            _create(path, total_bytes, copies * total_bytes, rows)
        images = np.memmap(path, np.uint8, "r", shape=(count, size, size, 3))
        return np.asarray(images), np.fromfile(path, "<u8", offset=pixel_bytes)
    except OSError as error:
        raise DrodError(
            f"Cannot use the cache in {path.parent}: {error.strerror}. Set DROD_CACHE to another folder."
        ) from error


def _has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def _create(path: Path, total_bytes: int, room_needed: int, rows: Callable[[], Rows]) -> None:
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    # The jobs of a sweep start together: one decodes, and the others wait for its result.
    with FileLock(path.with_suffix(".lock")):
        if _has_size(path, total_bytes):
            return
        for abandoned in path.parent.glob(f".{path.name}.*{PARTIAL_SUFFIX}"):
            abandoned.unlink()
        if room_needed > (free := shutil.disk_usage(path.parent).free):
            raise DrodError(
                f"The decoded images need {room_needed / 1e9:,.1f} GB, and {path.parent} has "
                f"{free / 1e9:,.1f} GB free. Lower data.image_size, or set DROD_CACHE to a larger disk."
            )
        # Plain writes, because a full disk under a writable memory map kills the process.
        with replacing(path) as partial, partial.open("wb") as file:
            file.writelines(_as_bytes(rows()))
            if file.tell() != total_bytes:
                raise DrodError("The data changed while it was being read. Run the same command again.")


def _as_bytes(rows: Rows) -> Iterator[bytes]:
    all_keys = []
    for images, keys in rows:
        yield images.tobytes()
        all_keys.append(keys.astype("<u8").tobytes())
    yield from all_keys
