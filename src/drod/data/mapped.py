"""Passes over images that are mapped from a file, without keeping their pages in this process's memory."""

import math
import mmap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from drod.data.dataset import Images, Integers

CHUNK_BYTES = 4 * 2**20


def in_chunks(images: Images, rows: Integers | None = None) -> Iterator[Images]:
    """Contiguous copies of `images[rows]`, by default of all, a few megabytes at a time."""
    rows = np.arange(len(images)) if rows is None else rows
    length = max(1, CHUNK_BYTES // math.prod(images.shape[1:]))
    for start in range(0, len(rows), length):
        chunk = np.ascontiguousarray(images[rows[start : start + length]])
        release(images)
        yield chunk


def release(images: Images) -> None:
    """Hand back the pages that have been read, if `images` are mapped. They come again on demand."""
    base: Any = images
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(base, mmap.mmap):
        with suppress(AttributeError):  # not on Windows
            base.madvise(mmap.MADV_DONTNEED)
