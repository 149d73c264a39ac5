"""The head under differential privacy: from noisy sums of each class's features to its nearest mean.

A photo adds one vector of length 1 for each encoder to one class's sums, and is in no other value.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from drod.data.dataset import Integers
from drod.frozen.features import STEPS, Features
from drod.frozen.head import Head
from drod.frozen.sums import Doubles
from drod.privacy.noise import noise_multiplier, share_of, with_noise
from drod.privacy.protocol import Quota
from drod.settings.privacy import PrivacySettings

# An encoder has so many times the budget of the next larger one, since more tiers rest on it.
_SHARE_RATIO = 1.3


class NoiseBlock(NamedTuple):
    """One encoder's part of a total."""

    columns: slice
    quota: Quota
    """The clients that send it, and how many of them must stay for the noise to be enough."""
    scale: float
    """Of each one's noise, in steps."""


def columns(widths: Sequence[int]) -> list[slice]:
    """Each tier's own encoder among the features, largest tier first, as `widths` are."""
    return [slice(start, end) for end, start in pairwise([*widths, 0])]


def plan_noise(tiers: Mapping[str, int], privacy: PrivacySettings, widths: Sequence[int]) -> list[NoiseBlock]:
    """For one total of the clients in `tiers`. Without secure aggregation, each is a total by itself.

    An encoder that too few of them run is left out. The rest share the budget.
    """
    minimum = privacy.min_clients if privacy.secure_aggregation else 1
    able = [[name for name, own in tiers.items() if own <= tier] for tier in range(len(widths))]
    sent = [(part, names) for part, names in zip(columns(widths), able, strict=True) if len(names) >= minimum]
    shares = [_SHARE_RATIO**place for place in range(len(sent))]
    blocks = []
    for (part, names), share in zip(sent, shares, strict=True):
        # So the squares of STEPS ÷ scale add up over the blocks to that of 1 ÷ the multiplier.
        scale = noise_multiplier(*privacy.guarantee) * STEPS * math.sqrt(sum(shares) / share)
        fewest = max(minimum, len(names) - privacy.dropouts)
        # A client knows its own share, so the others' must be enough without it.
        blocks.append(NoiseBlock(part, Quota(names, fewest), share_of(scale, max(1, fewest - 1))))
    return blocks


def class_sums(photos: Iterable[tuple[Integers, Features]], classes: int, widths: Sequence[int]) -> Integers:
    """[classes, widths[0]], in steps, of chunks of labels and features. Those may be of a smaller tier."""
    sums = np.zeros((classes, widths[0]), np.int64)
    for labels, features in photos:
        for part in columns(widths):
            if part.stop <= features.shape[1]:
                np.add.at(sums[:, part], labels, _bounded(features[:, part]))
    return sums


def with_own_noise(
    sums: Integers, name: str, blocks: Sequence[NoiseBlock], shares: Callable[[NoiseBlock], int]
) -> Integers:
    """What the client `name` sends for its `sums`: its blocks with noise, and zeros for the others.

    `shares` says for how many clients it draws a block's noise.
    """
    noisy = np.zeros_like(sums)
    for block in blocks:
        if name in block.quota.names:
            own = sums[:, block.columns]
            scale = block.scale * math.sqrt(shares(block))
            noisy[:, block.columns] = with_noise(own, scale) if scale else own
    return noisy


def nearest_mean_heads(sums: Integers, widths: Sequence[int]) -> list[Head]:
    """Each tier's head. An encoder scores by cosine, times √features, which makes its noise of unit size.

    Nothing is spent on counts or on the mean feature: the direction that all classes share is taken out.
    """
    weights = np.zeros(sums.shape[::-1], np.float32)
    for part in columns(widths):
        directions = _unit(_centred(sums[:, part]))
        shared = _unit(directions.sum(axis=0))
        own = _unit(directions - np.outer(directions @ shared, shared))
        weights[part] = math.sqrt(part.stop - part.start) * own.T
    ends = [part.stop for part in columns(widths) if sums[:, part].any()] or [widths[-1]]
    return [Head(weights[: min(width, ends[0])], np.zeros(len(sums), np.float32)) for width in widths]


def _bounded(features: Features) -> Integers:
    """Of length at most STEPS, whatever the encoder gave. Their own mean says little, and would take room."""
    return np.trunc(_unit(_centred(features)) * (STEPS - 1)).astype(np.int64)


def _centred(rows: NDArray[Any]) -> Doubles:
    return np.asarray(rows - rows.mean(axis=-1, keepdims=True), np.float64)


def _unit(rows: Doubles) -> Doubles:
    return np.asarray(rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(min=1e-9))
