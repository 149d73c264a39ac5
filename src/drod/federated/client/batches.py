"""A round's batches. Every random choice is made on the host, ahead of the steps that use it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from drod.federated.client.buffers import Reservoir
from drod.federated.client.local_data import Pool
from drod.nn.preprocessing import crop_and_flip, normalise
from drod.settings.data import DataSettings
from drod.settings.schema import TrainSettings

# Steps are augmented together, up to this many pixels: few calls, in bounded memory.
_PIXELS_PER_CHUNK = 2**19
# Favouring its own tier gives it at most this share of a client's steps, and adds at most this to their cost.
_MOST_FAVOURED_STEPS, _MOST_EXTRA_COST = 1 / 3, 0.4


class Draw(NamedTuple):
    rows: np.ndarray
    """Of the pool: the new images, then each replayed draw."""
    parts: tuple[int, ...]
    offers: bool
    """Whether the new images are offered to the reservoir after this step."""


class Loaded(NamedTuple):
    draw: Draw
    rows: Tensor
    images: Tensor
    labels: Tensor


def draw_steps(
    fresh: np.ndarray,
    reservoir: Reservoir,
    offering: bool,
    replay_draws: int,
    train: TrainSettings,
    rng: np.random.Generator,
) -> Iterator[Draw]:
    """Each epoch's shuffle of `fresh`, with a short last batch kept. This plays `reservoir` forward."""
    for epoch in range(train.epochs):
        shuffled = rng.permutation(fresh)
        for start in range(0, len(shuffled), train.batch):
            parts = [shuffled[start : start + train.batch]]
            if size := min(train.batch, len(reservoir.held)):
                parts += [rng.choice(reservoir.held, size, replace=False) for _ in range(replay_draws)]
            if offers := offering and epoch == 0:
                reservoir.offer(parts[0], rng)
            yield Draw(np.concatenate(parts), tuple(map(len, parts)), offers)


def own_tier_share(budgets: Sequence[float]) -> float:
    """The share of steps that go to the first of the affordable `budgets` without a uniform draw."""
    uniform = sum(budgets) / len(budgets)
    extra = budgets[0] / uniform - 1
    return min(_MOST_FAVOURED_STEPS, _MOST_EXTRA_COST / extra) if extra > 0 else 0.0


def load_steps(
    draws: Iterable[Draw], pool: Pool, data: DataSettings, rng: np.random.Generator
) -> Iterator[Loaded]:
    for chunk in _chunks(draws, _PIXELS_PER_CHUNK // data.image_size**2):
        rows = np.concatenate([draw.rows for draw in chunk])
        pixels = pool.pixels(rows)
        if data.crop_padding or data.flip:
            offsets = rng.integers(0, 2 * data.crop_padding + 1, size=(len(rows), 2))
            flips = (rng.random(len(rows)) < 0.5) & data.flip
            pixels = crop_and_flip(pixels, data.crop_padding, pool.upload(offsets), pool.upload(flips))
        sizes = [len(draw.rows) for draw in chunk]
        columns = (pool.upload(rows), normalise(pixels), pool.upload(pool.labels[rows]))
        yield from map(Loaded, chunk, *(column.split(sizes) for column in columns))


def _chunks(draws: Iterable[Draw], images: int) -> Iterator[list[Draw]]:
    chunk: list[Draw] = []
    count = 0
    for draw in draws:
        chunk.append(draw)
        if (count := count + len(draw.rows)) >= images:
            yield chunk
            chunk, count = [], 0
    if chunk:
        yield chunk
