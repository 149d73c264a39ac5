"""The mean and spread of each colour channel, for normalising a network's input."""

import numpy as np
from numpy.typing import NDArray

from drod.data.dataset import Images, Integers

_CHUNK_PIXELS = 2**20
_LEVELS = np.arange(256) / 255


def channel_statistics(images: Images, indices: Integers) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Mean [3] and standard deviation [3] of `images[indices]`, for pixels scaled to [0, 1].

    Levels are counted as integers, so the order of the images cannot change a bit of the result.
    A channel that never varies gets a deviation of 1, which makes dividing by it safe.
    """
    counts = np.zeros((3, 256), np.int64)
    step = max(1, _CHUNK_PIXELS // (images.shape[1] * images.shape[2]))
    in_order = np.sort(indices)  # a memory map is read fastest from front to back
    for start in range(0, len(in_order), step):
        pixels = images[in_order[start : start + step]].reshape(-1, 3)
        for channel in range(3):
            counts[channel] += np.bincount(pixels[:, channel], minlength=256)
    shares = counts / max(1, counts[0].sum())
    mean = (shares * _LEVELS).sum(axis=1)
    deviation = np.sqrt((shares * (_LEVELS - mean[:, None]) ** 2).sum(axis=1))
    return mean, np.where(np.count_nonzero(counts, axis=1) > 1, deviation, 1.0)
