"""The forms in which an application holds images, as pictures that `drod.data.pixels` decodes."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from drod._utils.errors import DrodError
from drod._utils.files import as_path
from drod.data.catalog import Encoded, Picture
from drod.data.in_memory.examples import pixels_of

_BYTES = bytes | bytearray | memoryview


def is_one_image(images: Any) -> bool:
    if hasattr(images, "ndim") and not isinstance(images, memoryview):
        return bool(images.ndim in (2, 3))
    return isinstance(images, str | os.PathLike | _BYTES | Image.Image) or not isinstance(images, Iterable)


def as_picture(image: Any, name: str) -> Picture:
    """`name` is what messages call it."""
    if isinstance(image, str | os.PathLike):
        return as_path(image)
    if isinstance(image, _BYTES):
        return Encoded(name, bytes(image))
    if not (isinstance(image, Image.Image) or hasattr(image, "ndim")):
        raise DrodError(f"{name} is a {type(image).__name__}. Give a path, bytes, a PIL image or an array.")
    pixels = pixels_of(image, name)
    is_deep_grey = pixels.shape[2] == 1 and (isinstance(image, Image.Image) or pixels.dtype == np.uint16)
    if not pixels.size:
        raise DrodError(f"{name} has no pixels.")
    if not (pixels.dtype == np.uint8 or is_deep_grey):
        # One frame cannot tell a dark image from 0 to 255 from a bright one from 0 to 1.
        if not (pixels.dtype.kind in "bf" and ((pixels >= 0) & (pixels <= 1)).all()):
            raise DrodError(
                f"{name} must be uint8 from 0 to 255, or floats from 0 to 1. Do not normalise it."
            )
        pixels = np.rint(255 * pixels.astype(np.float32)).astype(np.uint8)
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels
