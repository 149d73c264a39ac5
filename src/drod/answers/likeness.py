"""How like each class an image is, by its features and the class's mean.

Frozen encoders tell all kinds of images apart, and the cosine will do. A trained tier, above all a narrow
one, gives every image much the same features. It takes a weighted distance, and knows blank frames by their
pixels.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drod.data.dataset import Images, Integers

Means = NDArray[np.int8]
"""[features, classes] in units of 1 / `MEAN_STEPS`. A class with no mean has zeros."""

Weights = NDArray[np.int8]
"""[features] in units of 1 / `WEIGHT_STEPS`."""

MEAN_STEPS = 127
WEIGHT_STEPS = 16
DISTANCE_SCALE = 4
"""Spreads the usual squared distances over the likenesses from 0 to 1."""
BLANK_VARIANCE = (5 / 255) ** 2
FAR = 1e6
"""Turns any gap that float32 can tell into one far beyond the range of a cosine."""
TINY = 1e-12

_SENSOR_NOISE = 4
# Of the mean variance, added to each feature's.
_SHRINKAGE = 0.05


def blank_frames(size: int) -> Images:
    """What a covered lens or a bare wall gives: greys and plain colours, without and with noise."""
    greys = [(level,) * 3 for level in (0, 85, 170, 255)]
    colours = [colour for colour in product((50, 200), repeat=3) if len(set(colour)) > 1]
    plain = np.tile(np.array([*greys, *colours], np.int16)[:, None, None], (1, size, size, 1))
    noise = np.random.default_rng(0).integers(-_SENSOR_NOISE, _SENSOR_NOISE + 1, plain.shape[1:], np.int16)
    return np.concatenate([plain, plain + noise]).clip(0, 255).astype(np.uint8)


def class_means(sums: Sequence[NDArray[Any]], blanks: NDArray[Any]) -> Means:
    """From each class's sum of features, as one [classes, width] for each block of the features.

    `blanks` [N, features] are those of `blank_frames`. Their direction is taken out of every mean, or a blank
    frame would be like any class that has a plain background. A class that lacks some blocks is compared on
    the others, which must be of equal length.
    """
    ends = np.cumsum([block.shape[1] for block in sums])
    blocks = []
    for block, of_blanks in zip(sums, np.split(blanks, ends[:-1], axis=1), strict=True):
        blank = unit(unit(of_blanks).sum(axis=0))
        blocks.append(unit(block - np.outer(block @ blank, blank)))
    present = np.sum([block.any(axis=1) for block in blocks], axis=0)
    means = np.hstack(blocks).T * (math.sqrt(len(blocks)) / present.clip(min=1))
    return np.ascontiguousarray(np.rint(MEAN_STEPS * means.clip(-1, 1)), np.int8)


def weighted_means(counts: NDArray[Any], sums: NDArray[Any], squares: NDArray[Any]) -> tuple[Means, Weights]:
    """From features of length 1: each class's `counts` and `sums`, and the sum of all their `squares`.

    A feature's weight is 1 over its deviation within a class, scaled so that weighted features have a length
    of about 1. The means are weighted too.
    """
    images = max(1, counts.sum())
    means = sums / counts.clip(min=1)[:, None]
    within = (squares - (means * sums).sum(axis=0)).clip(min=0) / images
    weights = (within + _SHRINKAGE * within.mean() + TINY) ** -0.5
    weights /= math.sqrt(weights**2 @ squares / images + TINY)
    steps = np.rint(WEIGHT_STEPS * weights).clip(1, np.iinfo(np.int8).max)
    weighted = (means * steps / WEIGHT_STEPS).T.clip(-1, 1)
    return np.ascontiguousarray(np.rint(MEAN_STEPS * weighted), np.int8), steps.astype(np.int8)


def class_totals(features: NDArray[Any], labels: Integers, classes: int) -> tuple[NDArray[Any], ...]:
    """The arguments of `weighted_means`, for some images."""
    directions = unit(features)
    sums = np.zeros((classes, features.shape[1]))
    np.add.at(sums, labels, directions)
    return np.bincount(labels, minlength=classes), sums, (directions**2).sum(axis=0)


def likenesses(features: Any, means: Means, weights: Weights | None, xp: Any = np) -> Any:
    """[N, classes], up to 1: the cosines to `means`, or with `weights` a falling function of the distances.

    A class with no mean has about 0. `xp` is NumPy or PyTorch.
    """
    directions = features / ((features * features).sum(axis=1, keepdims=True) + TINY) ** 0.5
    centres = xp.asarray(np.divide(means, MEAN_STEPS, dtype=np.float32))
    if weights is None:
        return directions @ centres
    points = directions * xp.asarray(np.divide(weights, WEIGHT_STEPS, dtype=np.float32))
    squares = (points * points).sum(axis=1, keepdims=True) - 2 * points @ centres
    return 1 / (1 + DISTANCE_SCALE * (squares + xp.asarray(squared_lengths(means))))


def squared_lengths(means: Means) -> NDArray[np.float32]:
    """[classes]. A class with no mean is far from everything."""
    return np.where(means.any(axis=0), ((means / MEAN_STEPS) ** 2).sum(axis=0), 1000).astype(np.float32)


def marking_blanks(features: Any, inputs: Any) -> Any:
    """`features`, with those of the blank frames among `inputs` [N, 3, S, S] all turned one way.

    No photo's features point that way, so a blank frame is like a class only if that has blank frames too.
    """
    variance = ((inputs * inputs).mean(axis=(2, 3)) - inputs.mean(axis=(2, 3)) ** 2).mean(axis=1)
    return features - FAR * (variance < BLANK_VARIANCE)[:, None]


def of_best_class(values: Any, gaps: Any, xp: Any = np) -> Any:
    """[N, 1]: the entries of `values` [N, classes] at which `gaps` are 0, without ArgMax or Gather."""
    return xp.amax(values - FAR * gaps, axis=1, keepdims=True)


def unit(rows: NDArray[Any]) -> NDArray[np.float64]:
    """Each row scaled to length 1, unless it is 0."""
    rows = np.asarray(rows, np.float64)
    return np.asarray(rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(min=TINY))
