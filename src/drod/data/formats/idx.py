"""IDX files, plain or gzipped, as MNIST and its relatives come."""

import gzip
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from drod._utils.errors import DrodError
from drod.data.catalog import MAX_PIXELS, Catalog, Part, Picture, make_catalog, require_few_enough
from drod.data.names import Role, role_in, words

_UNSIGNED_BYTES = b"\0\0\x08"


def is_idx(path: Path) -> bool:
    return not {"idx1", "idx3"}.isdisjoint(words(path.name)) and path.name.endswith(("ubyte", "ubyte.gz"))


def read(root: Path, files: Sequence[Path]) -> Catalog:
    found: dict[Role, dict[str, Path]] = {}
    for path in files:
        pair = found.setdefault(role_in(path.name) or "train", {})
        first = pair.setdefault("images" if "idx3" in words(path.name) else "labels", path)
        # A file often lies beside the archive that it was unpacked from.
        if words(first.name.removesuffix(".gz")) != words(path.name.removesuffix(".gz")):
            raise DrodError(
                f"{root} holds several IDX datasets, with {first.name} and {path.name}. "
                "Give each a folder of its own."
            )
    for pair in found.values():
        for kind in {"images", "labels"} - pair.keys():
            raise DrodError(
                f"{next(iter(pair.values()))} has no IDX file of {kind} beside it. Add that file."
            )
    parts = {role: _part(pair["images"], pair["labels"]) for role, pair in found.items()}
    return make_catalog(root, parts, layout="IDX files")


def _part(images: Path, labels: Path) -> Part:
    with _opened(images, 3) as (_, (count, height, width)):
        require_few_enough(images, count)
        if not 0 < height * width <= MAX_PIXELS:
            raise DrodError(f"{images} has images of {width}×{height}. The limit is {MAX_PIXELS:,} pixels.")
    with _opened(labels, 1) as (file, (label_count,)):
        if label_count != count:
            raise DrodError(
                f"{images} has {count:,} images, but {labels.name} has {label_count:,} labels. "
                "Use the two files of one download."
            )
        names = [str(label) for label in _exactly(file, count)]
    return Part(names, lambda: _pictures(images), [images])


def _pictures(path: Path) -> Iterator[Picture]:
    with _opened(path, 3) as (file, (count, *shape)):
        for _ in range(count):
            yield np.frombuffer(_exactly(file, math.prod(shape)), np.uint8).reshape(shape)
        file.read(1)  # gzip verifies its checksum only on reaching the end


@contextmanager
def _opened(path: Path, axes: int) -> Iterator[tuple[BufferedIOBase, tuple[int, ...]]]:
    """Yield the file, positioned at its first value, and the shape of its array."""
    try:
        with path.open("rb") as raw:
            # By content, since browsers unpack these files and keep the name.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            if _exactly(file, 4) != _UNSIGNED_BYTES + bytes([axes]):
                raise DrodError(f"{path} is not an IDX file of bytes with {axes} axes. Download it again.")
            yield file, struct.unpack(f">{axes}I", _exactly(file, 4 * axes))
    except (OSError, EOFError, zlib.error) as error:
        raise DrodError(f"Cannot read {path}: {error}. Download it again.") from error


def _exactly(file: BufferedIOBase, count: int) -> bytes:
    if len(content := file.read(count)) < count:
        raise EOFError("it ends too early")
    return content
