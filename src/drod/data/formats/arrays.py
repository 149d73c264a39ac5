"""Infers the axis order and value range of image arrays, and the encoding of label arrays."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from drod._utils.errors import DrodError
from drod.data.catalog import MAX_PIXELS, Picture
from drod.data.names import tidy

_MAX_CHANNELS = 4
_SAMPLE = 64
_ROUNDING = 1e-3


class Levels(NamedTuple):
    black: float
    white: float


BYTES = Levels(0, 255)
USUAL = (BYTES, Levels(0, 1), Levels(-1, 1), Levels(-128, 127), Levels(0, 65_535))
"""The ranges that another file of the same kind would get too."""


def levels_of(low: float, high: float, dtype: np.dtype[Any]) -> Levels:
    """The customary range that values from `low` to `high` are in, or else just their own range."""
    # Each with the least that the brightest value must be: a range far too wide would crush every detail.
    customary = {
        Levels(0, 1): 0,
        Levels(-1, 1): 0,
        BYTES: 32 if dtype.kind == "f" else 0,
        Levels(-128, 127): 32,
        Levels(0, 4095): 1024,
        Levels(0, 65_535): 16_384,
    }
    for levels, brightest in customary.items():
        margin = _ROUNDING * levels.white if dtype.kind == "f" else 0
        if levels.black - margin <= low and brightest <= high <= levels.white + margin:
            return levels
    return Levels(low, max(high, low + 1))


def pictures(images: NDArray[Any], levels: Levels) -> Iterator[Picture]:
    """Each of `images` [N, H, W, C] in 8 bits."""
    for image in images[..., 0] if images.shape[3] == 1 else images:
        if image.dtype == np.uint8 and levels == BYTES:
            yield image
        else:
            scaled = (image.astype(np.float64) - levels.black) * (255 / (levels.white - levels.black))
            yield np.rint(scaled).clip(0, 255).astype(np.uint8)


def channels_last(images: NDArray[Any], count: int, name: str) -> NDArray[Any]:
    """View `count` images as [N, H, W, C]."""
    shape = images.shape
    if images.ndim > 1 and shape[0] != count and shape[-1] == count:  # as MATLAB orders them
        images = np.moveaxis(images, -1, 0)
    if images.ndim == 2:
        images = _unflattened(images, name)
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim == 4 and _has_channels_first(images.shape):
        images = np.moveaxis(images, 1, 3)
    if images.ndim != 4 or images.shape[3] > _MAX_CHANNELS or 0 in images.shape[1:]:
        raise DrodError(
            f"{name} has the shape {shape}. Save images as N×H×W, N×H×W×C or N×C×H×W, with C ≤ 4."
        )
    if len(images) != count:
        raise DrodError(f"{name} has {len(images):,} images for {count:,} labels. Save one label for each.")
    if images.shape[1] * images.shape[2] > MAX_PIXELS:
        raise DrodError(f"{name} has images over the limit of {MAX_PIXELS:,} pixels. Shrink them.")
    return images


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    return shape[3] > _MAX_CHANNELS or (shape[1] in (1, 3) and shape[3] not in (1, 3))


def _unflattened(rows: NDArray[Any], name: str) -> NDArray[Any]:
    count, length = rows.shape
    if (side := math.isqrt(length)) ** 2 == length:
        return rows.reshape(count, side, side)
    if 3 * (side := math.isqrt(length // 3)) ** 2 != length:
        raise DrodError(
            f"{name} has rows of {length} values, which are not square images. Save it as N×H×W×C."
        )
    # Colours are stored either pixel by pixel or plane by plane. The wrong reading scrambles neighbours.
    readings = [rows.reshape(count, side, side, 3), np.moveaxis(rows.reshape(count, 3, side, side), 1, 3)]
    return min(readings, key=_roughness)


def _roughness(images: NDArray[Any]) -> float:
    sample = images[:_SAMPLE].astype(np.float64)
    return float(sum(np.abs(np.diff(sample, axis=axis)).sum() for axis in (1, 2)))


def label_names(labels: NDArray[Any], classes: Sequence[str], name: str) -> list[str]:
    """Spell out labels given as [N], [N, 1] or one-hot [N, K]. Numbers index `classes`, if there are any."""
    if labels.ndim == 2 and 1 in labels.shape:
        labels = labels.ravel()
    if labels.ndim == 2 and labels.dtype.kind in "biuf" and _is_one_hot(labels):
        labels = labels.argmax(axis=1) if labels.size else labels.ravel()
    if labels.ndim != 1:
        raise DrodError(
            f"{name} has the shape {labels.shape} and is not one-hot. Save one label for each image."
        )
    if labels.dtype.kind in "SU":
        names = texts(labels, name)
        if "" in names:
            raise DrodError(f"{name} has an empty label at index {names.index('')}. Label every image.")
        return names
    if labels.dtype.kind not in "biuf" or not (np.isfinite(labels).all() and (labels % 1 == 0).all()):
        raise DrodError(f"{name} holds values that are neither whole numbers nor text. Save class labels.")
    numbers = [int(label) for label in labels.tolist()]
    if not classes:
        return [str(number) for number in numbers]
    if stray := [number for number in numbers if not 0 <= number < len(classes)]:
        raise DrodError(
            f"{name} has the label {stray[0]}, but {len(classes)} class names. Count labels from 0."
        )
    return [classes[number] for number in numbers]


def _is_one_hot(labels: NDArray[Any]) -> bool:
    return bool(((labels == 1).sum(axis=1) == 1).all() and np.count_nonzero(labels) == len(labels))


def texts(array: NDArray[Any], name: str) -> list[str]:
    try:
        return [
            tidy(item.decode() if isinstance(item, bytes) else str(item)) for item in array.ravel().tolist()
        ]
    except UnicodeDecodeError as error:
        raise DrodError(f"{name} holds bytes that are not UTF-8. Save it as an array of str.") from error
