"""Decoding many pictures on all cores, in order and in bounded memory."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np

from drod._utils import machine
from drod._utils.display import Display
from drod.data.catalog import Encoded, Picture
from drod.data.dataset import RECORD, Fault, Images, Mask, Range, Records

_MAX_THREADS = 16
_MAX_BATCH = 256
_MAX_BATCH_BYTES = 2**20
_FEWEST_FOR_PROGRESS = 100


class Batch(NamedTuple):
    images: Images
    """Black where the record's fault says that the picture is unreadable."""
    records: Records


def decode_all(
    pictures: Iterable[Picture],
    count: int,
    size: int,
    resize: str,
    display: Display,
    intensity_range: Range = (),
) -> Iterator[Batch]:
    """Decode `count` pictures to squares of `size`, and yield them in batches."""
    threads = min(machine.usable_cores(), _MAX_THREADS)
    length = max(1, min(_MAX_BATCH, _MAX_BATCH_BYTES // (3 * size**2), math.ceil(count / (16 * threads))))
    work = partial(_decode_batch, size=size, resize=resize, intensity_range=intensity_range)
    progress = display.progress("Decoding images", count) if count >= _FEWEST_FOR_PROGRESS else nullcontext()
    with progress as advance, quiet_pillow():
        for batch in _in_parallel(work, _batched(pictures, length), threads):
            if advance:
                for _ in range(len(batch.images)):
                    advance("")
            yield batch


def is_readable(records: Records) -> Mask:
    readable: Mask = records["fault"] <= Fault.CUT_SHORT
    return readable


@contextmanager
def quiet_pillow() -> Iterator[None]:
    """Pillow warns of odd metadata, which does no harm, and of sizes that our own limit allows."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def _batched(pictures: Iterable[Picture], length: int) -> Iterator[list[Picture]]:
    batch: list[Picture] = []
    held_bytes = 0
    for picture in pictures:
        batch.append(picture)
        held_bytes += len(picture.content) if isinstance(picture, Encoded) else getattr(picture, "nbytes", 0)
        if len(batch) == length or held_bytes > _MAX_BATCH_BYTES:
            yield batch
            batch, held_bytes = [], 0
    if batch:
        yield batch


def _in_parallel(
    work: Callable[[list[Picture]], Batch], batches: Iterable[list[Picture]], threads: int
) -> Iterator[Batch]:
    """Like `Executor.map`, but without reading all its input first. Pillow's decoders release the GIL."""
    pending: deque[Future[Batch]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for batch in batches:
            pending.append(pool.submit(work, batch))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # The garbage collector may close this generator in a thread that is starting, where a wait deadlocks.
        pool.shutdown(wait=False, cancel_futures=True)


def _decode_batch(pictures: list[Picture], size: int, resize: str, intensity_range: Range) -> Batch:
    from drod.data import thumbnails
    from drod.data.pixels import UnreadableError, decode_without_thumbnail

    batch = Batch(np.zeros((len(pictures), size, size, 3), np.uint8), np.zeros(len(pictures), RECORD))
    reduced: dict[int, thumbnails.Reduced] = {}
    for place, picture in enumerate(pictures):
        try:
            batch.images[place], batch.records[place], reduced[place] = decode_without_thumbnail(
                picture, size, resize, intensity_range
            )
        except UnreadableError as error:
            batch.records["fault"][place] = error.fault
    batch.records["thumbnail"][list(reduced)] = thumbnails.of_reduced(list(reduced.values()))
    return batch
