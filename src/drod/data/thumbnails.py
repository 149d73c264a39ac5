"""The thumbnails that the checks compare: each whole image, stretched to a square of 16 pixels."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from drod.data.dataset import THUMBNAIL_SIDE


class Reduced(NamedTuple):
    """An image averaged over whole blocks, to under 64 pixels a side."""

    content: bytes
    size: tuple[int, int]
    extent: tuple[float, float]
    """The size without the missing part of the last blocks."""


def reduce(image: Image.Image, content: bytes) -> Reduced:
    """`content` is the RGB image's bytes."""
    # Averaging blocks is quick. Leaving two to a thumbnail's pixel keeps resized copies alike.
    width, height = image.size
    across, down = width // (2 * THUMBNAIL_SIDE) or 1, height // (2 * THUMBNAIL_SIDE) or 1
    if across > 1 or down > 1:
        image = image.reduce((across, down))
        content = image.tobytes()
    return Reduced(content, image.size, (width / across, height / down))


def of_reduced(images: Sequence[Reduced]) -> NDArray[np.uint8]:
    """[N, 16, 16, 3], exactly as if each were resized alone.

    A call to Pillow costs more than resizing so few pixels, so images of one size share two calls.
    """
    side, rows_of = THUMBNAIL_SIDE, defaultdict(list)
    for row, image in enumerate(images):
        rows_of[image.size, image.extent].append(row)
    found, bilinear = np.empty((len(images), side, side, 3), np.uint8), Image.Resampling.BILINEAR
    for ((width, height), (right, bottom)), rows in rows_of.items():
        count = len(rows)
        column = Image.frombytes(
            "RGB", (width, count * height), b"".join(images[row].content for row in rows)
        )
        if count == 1:
            found[rows] = np.asarray(column.resize((side, side), bilinear, (0, 0, right, bottom)))
            continue
        narrow = np.asarray(column.resize((side, column.height), bilinear, (0, 0, right, column.height)))
        strip = Image.fromarray(narrow.reshape(count, height, side, 3).swapaxes(0, 1).reshape(height, -1, 3))
        flat = np.asarray(strip.resize((strip.width, side), bilinear, (0, 0, strip.width, bottom)))
        found[rows] = flat.reshape(side, count, side, 3).swapaxes(0, 1)
    return found
