"""Plans and loads a round's batches. All random choices are made on the CPU, before the steps."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from drod.methods.continual import Batch, Classes
from drod.nn.preprocessing import crop_and_flip, normalise, zoom_and_flip
from drod.settings.data import DataSettings
from drod.settings.schema import TrainSettings
from drod.trained.local.buffers import Reservoir
from drod.trained.local.state import LocalData

# Steps are augmented together, up to this many pixels: few calls, in bounded memory.
_PIXELS_PER_CHUNK = 2**19
# Bounds what a small update costs, however large the buffer has grown.
_TOP_UP_BATCHES = 4


class BatchPlan(NamedTuple):
    rows: np.ndarray
    """Of `LocalData`: the new images, then each replayed part."""
    parts: tuple[int, ...]
    offered: bool
    """Whether the new images are offered to the reservoir after this step."""


def topped_up(fresh: np.ndarray, buffered: np.ndarray, batch: int, rng: np.random.Generator) -> np.ndarray:
    """`fresh`, with random `buffered` rows added until they are as many as those, or `_TOP_UP_BATCHES`.

    Without them, a few new images would be half of every batch, and a client with none would sit out while
    the others forget its classes.
    """
    missing = min(len(buffered), _TOP_UP_BATCHES * batch) - len(fresh)
    return np.concatenate([fresh, rng.choice(buffered, missing, replace=False)]) if missing > 0 else fresh


def plan_batches(
    rows: np.ndarray,
    reservoir: Reservoir,
    offering: bool,
    replay_draws: int,
    train: TrainSettings,
    rng: np.random.Generator,
    first_fresh: int = 0,
) -> Iterator[BatchPlan]:
    """Shuffle `rows` into each epoch's batches, and add replayed ones.

    If `offering`, fill `reservoir` with the rows from `first_fresh` on. Those below come from the buffer.
    """
    waiting = np.empty(0, np.int64)

    def replayed(size: int) -> np.ndarray:
        nonlocal waiting
        if offering or not train.shuffle_replay:  # a buffer that is still changing has no order to go through
            return rng.choice(reservoir.held, size, replace=False)
        if len(waiting) < size:
            waiting = np.concatenate([waiting, rng.permutation(reservoir.held)])
        drawn = waiting[:size]
        waiting = waiting[size:]
        return drawn

    for epoch in range(train.epochs):
        shuffled = rng.permutation(rows)
        for start in range(0, len(shuffled), train.batch):
            parts = [shuffled[start : start + train.batch]]
            if size := min(train.replay_batch, len(reservoir.held)):
                parts += [replayed(size) for _ in range(replay_draws)]
            if offered := offering and epoch == 0:
                reservoir.offer(parts[0][parts[0] >= first_fresh], rng)
            yield BatchPlan(np.concatenate(parts), tuple(map(len, parts)), offered)


def load_batches(
    plans: Iterable[BatchPlan],
    local: LocalData,
    classes: Classes,
    log_prior: Tensor,
    data: DataSettings,
    rng: np.random.Generator,
) -> Iterator[tuple[Batch, Tensor, bool]]:
    """For each plan, the augmented batch, its rows on the device, and the plan's `offered`."""
    for chunk in _chunks(plans, _PIXELS_PER_CHUNK // data.image_size**2):
        rows = np.concatenate([plan.rows for plan in chunk])
        sizes = [len(plan.rows) for plan in chunk]
        columns = (augmented(local, rows, data, rng), local.upload(local.labels[rows]), local.upload(rows))
        for plan, images, labels, own_rows in zip(
            chunk, *(column.split(sizes) for column in columns), strict=True
        ):
            yield Batch(images, labels, plan.parts, classes, log_prior), own_rows, plan.offered


def augmented(local: LocalData, rows: np.ndarray, data: DataSettings, rng: np.random.Generator) -> Tensor:
    """Those `rows` cropped and flipped at random, and normalised: [N, 3, S, S]."""
    pixels = local.pixels(rows)
    if not (data.crop_padding or data.flip):
        return normalise(pixels)
    offsets = rng.integers(0, 2 * data.crop_padding + 1, size=(len(rows), 2))
    flips = local.upload((rng.random(len(rows)) < 0.5) & data.flip)
    if data.crop == "shift":
        return normalise(crop_and_flip(pixels, data.crop_padding, local.upload(offsets), flips))
    # The height follows the width halfway, so that few parts are far from square.
    cut = (offsets + offsets[:, :1]) / 2
    shares = local.upload((1 - cut / data.image_size).astype(np.float32))
    places = local.upload(rng.uniform(-1, 1, (len(rows), 2)).astype(np.float32))
    return zoom_and_flip(normalise(pixels), shares, places, flips)


def _chunks(plans: Iterable[BatchPlan], images: int) -> Iterator[list[BatchPlan]]:
    chunk: list[BatchPlan] = []
    count = 0
    for plan in plans:
        chunk.append(plan)
        if (count := count + len(plan.rows)) >= images:
            yield chunk
            chunk = []
            count = 0
    if chunk:
        yield chunk
