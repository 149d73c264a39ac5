"""How like its predicted class an image is: the cosine between its features and the class's mean."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drod.data.dataset import Images

Means = NDArray[np.int8]
"""[features, classes] in units of 1 / `MEAN_STEPS`. A class with no mean has zeros."""

MEAN_STEPS = 127
FAR = 1e6
"""Turns any gap that float32 can tell into one far beyond the range of a cosine."""
TINY = 1e-12

_SENSOR_NOISE = 4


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


def likeness(gaps: Any, features: Any, means: Any, xp: Any = np) -> Any:
    """[N, 1], for the class whose entry of `gaps` [N, classes] is 0. `xp` is NumPy or PyTorch."""
    lengths = ((features * features).sum(axis=1, keepdims=True) + TINY) ** 0.5
    cosines = (features @ means) / (MEAN_STEPS * lengths)
    return of_best_class(cosines, gaps, xp)


def of_best_class(values: Any, gaps: Any, xp: Any = np) -> Any:
    """[N, 1]: the entries of `values` [N, classes] at which `gaps` are 0, without ArgMax or Gather."""
    return xp.amax(values - FAR * gaps, axis=1, keepdims=True)


def unit(rows: NDArray[Any]) -> NDArray[np.float64]:
    """Each row scaled to length 1, unless it is 0."""
    rows = np.asarray(rows, np.float64)
    return np.asarray(rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(min=TINY))
