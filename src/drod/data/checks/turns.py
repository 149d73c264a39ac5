"""Flips and quarter turns of square images, and one pose that all eight versions of a picture share."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Pixel = TypeVar("Pixel", np.uint8, np.int16)
Poses = NDArray[np.bool_]
"""[N, 3]: whether each image is to be flipped left to right, then top to bottom, and then transposed."""


def poses_of(grey: NDArray[np.int16]) -> Poses:
    """What brings each image's centre of brightness into the same eighth of the square."""
    offsets = 2 * np.arange(grey.shape[1]) - (grey.shape[1] - 1)
    across, down = grey.sum(axis=1) @ offsets, grey.sum(axis=2) @ offsets
    return np.stack([across < 0, down < 0, np.abs(down) > np.abs(across)], axis=1)


def posed(images: NDArray[Pixel], poses: Poses, undo: bool = False) -> NDArray[Pixel]:
    """`images` are [N, S, S] or [N, S, S, 3]."""
    moved = images.copy()
    for step in (2, 1, 0) if undo else (0, 1, 2):
        own = moved[poses[:, step]]
        moved[poses[:, step]] = own.swapaxes(1, 2) if step == 2 else np.flip(own, 2 - step)
    return moved
