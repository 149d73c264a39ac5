"""Plans and loads a round's batches. All random choices are made on the CPU, before the steps."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from drod.federated.client.buffers import Reservoir
from drod.federated.client.local_data import LocalData
from drod.methods.continual import Batch, Classes
from drod.nn.preprocessing import crop_and_flip, normalise
from drod.settings.data import DataSettings
from drod.settings.schema import TrainSettings

# Steps are augmented together, up to this many pixels: few calls, in bounded memory.
_PIXELS_PER_CHUNK = 2**19


class BatchPlan(NamedTuple):
    rows: np.ndarray
    """Of `LocalData`: the new images, then each replayed part."""
    parts: tuple[int, ...]
    offered: bool
    """Whether the new images are offered to the reservoir after this step."""


def plan_batches(
    fresh: np.ndarray,
    reservoir: Reservoir,
    offering: bool,
    replay_draws: int,
    train: TrainSettings,
    rng: np.random.Generator,
) -> Iterator[BatchPlan]:
    """Shuffle `fresh` into each epoch's batches, and add replayed rows. If `offering`, fill `reservoir`."""
    for epoch in range(train.epochs):
        shuffled = rng.permutation(fresh)
        for start in range(0, len(shuffled), train.batch):
            parts = [shuffled[start : start + train.batch]]
            if size := min(train.batch, len(reservoir.held)):
                parts += [rng.choice(reservoir.held, size, replace=False) for _ in range(replay_draws)]
            if offered := offering and epoch == 0:
                reservoir.offer(parts[0], rng)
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
        pixels = local.pixels(rows)
        if data.crop_padding or data.flip:
            offsets = rng.integers(0, 2 * data.crop_padding + 1, size=(len(rows), 2))
            flips = (rng.random(len(rows)) < 0.5) & data.flip
            pixels = crop_and_flip(pixels, data.crop_padding, local.upload(offsets), local.upload(flips))
        sizes = [len(plan.rows) for plan in chunk]
        columns = (normalise(pixels), local.upload(local.labels[rows]), local.upload(rows))
        for plan, images, labels, own_rows in zip(chunk, *(one.split(sizes) for one in columns), strict=True):
            yield Batch(images, labels, plan.parts, classes, log_prior), own_rows, plan.offered


def _chunks(plans: Iterable[BatchPlan], images: int) -> Iterator[list[BatchPlan]]:
    chunk: list[BatchPlan] = []
    count = 0
    for plan in plans:
        chunk.append(plan)
        if (count := count + len(plan.rows)) >= images:
            yield chunk
            chunk, count = [], 0
    if chunk:
        yield chunk
