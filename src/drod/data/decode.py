"""Decoding many pictures on all cores, in order and in bounded memory."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np

from drod._utils import machine
from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.data.catalog import Encoded, Picture
from drod.data.dataset import Images, Keys

_MAX_THREADS = 16
_MAX_BATCH = 256
_MAX_BATCH_BYTES = 16 * 2**20
_FEWEST_FOR_PROGRESS = 100
_MOST_NAMED = 10


class Batch(NamedTuple):
    images: Images
    keys: Keys
    faults: list[str]


def decode_all(
    pictures: Iterable[Picture], count: int, size: int, resize: str, display: Display
) -> Iterator[Batch]:
    """Yield `count` pictures in batches, and raise an error that names any that cannot be read."""
    threads = min(machine.usable_cores(), _MAX_THREADS)
    length = max(1, min(_MAX_BATCH, _MAX_BATCH_BYTES // (3 * size**2), math.ceil(count / (16 * threads))))
    batches = _batched(pictures, length)
    faults: list[str] = []
    progress = display.progress("Decoding images", count) if count >= _FEWEST_FOR_PROGRESS else nullcontext()
    with progress as advance, quiet_pillow():
        for batch in _in_parallel(lambda some: _decode_batch(some, size, resize), batches, threads):
            faults += batch.faults
            if len(faults) > _MOST_NAMED:
                break
            if advance:
                for _ in batch.keys:
                    advance("")
            yield batch
    if faults:
        raise unreadable(faults)


@contextmanager
def quiet_pillow() -> Iterator[None]:
    """Pillow warns of odd metadata, which does no harm, and of sizes that our own limit allows."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def unreadable(faults: Sequence[str]) -> DrodError:
    more = "; and more" if len(faults) > _MOST_NAMED else ""
    them = "it" if len(faults) == 1 else "them"
    return DrodError(
        f"Cannot read {'; '.join(faults[:_MOST_NAMED])}{more}.\n"
        f"Save {them} again as JPEG or PNG, or remove {them}."
    )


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
    with ThreadPoolExecutor(threads) as pool:
        for batch in batches:
            pending.append(pool.submit(work, batch))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _decode_batch(pictures: list[Picture], size: int, resize: str) -> Batch:
    from drod.data.pixels import UnreadableError, decode

    batch = Batch(np.zeros((len(pictures), size, size, 3), np.uint8), np.zeros(len(pictures), np.uint64), [])
    for place, picture in enumerate(pictures):
        try:
            batch.images[place], batch.keys[place] = decode(picture, size, resize)
        except UnreadableError as error:
            batch.faults.append(str(error))
    return batch
