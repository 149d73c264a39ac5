"""One picture, in whatever format and orientation, to a square of 8-bit RGB."""

import io
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from drod.data.catalog import MAX_PIXELS, Encoded, Picture
from drod.data.names import key_of

# Pillow can open more, among them EPS, which it reads by handing the file to a PostScript interpreter.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_TOO_LARGE = f"over the limit of {MAX_PIXELS // 10**6} million pixels"


class UnreadableError(Exception):
    """Its message names the picture and the cause."""


def decode(picture: Picture, size: int, resize: str) -> tuple[NDArray[np.uint8], int]:
    """Return the picture as [size, size, 3], and a hash of its upright RGB pixels at full size."""
    image = _as_rgb(Image.fromarray(picture)) if isinstance(picture, np.ndarray) else _read(picture)
    return np.asarray(_square(image, size, resize)), key_of(struct.pack("<II", *image.size), image.tobytes())


def shorter_side(picture: Picture) -> int:
    if isinstance(picture, np.ndarray):
        return int(min(picture.shape[:2]))
    return min(_read(picture).size)


def _read(picture: Path | Encoded) -> Image.Image:
    name, file = (
        (picture, picture) if isinstance(picture, Path) else (picture.name, io.BytesIO(picture.content))
    )
    Image.init()
    try:
        with Image.open(file, formats=[known for known in _FORMATS if known in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(_TOO_LARGE)
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _as_rgb(image)
    except UnidentifiedImageError as error:
        raise UnreadableError(f"{name} (not an image in a format that drod reads)") from error
    except Image.DecompressionBombError as error:
        raise UnreadableError(f"{name} ({_TOO_LARGE})") from error
    except Exception as error:  # on damaged files, Pillow's decoders raise errors of many kinds
        raise UnreadableError(f"{name} ({getattr(error, 'strerror', None) or error})") from error


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(np.asarray(image))
    if image.has_transparency_data:
        # What lies under a transparent pixel is arbitrary, and viewers show it as white.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bit(grey: NDArray[np.integer | np.floating]) -> Image.Image:
    """Scale deep grey values down. Pillow's own conversion would clip them, leaving a white image."""
    white = 1 if grey.dtype.kind == "f" else 65_535
    if not (grey.min() >= 0 and grey.max() <= white):
        raise ValueError(f"its values of type {grey.dtype.name} are not all between 0 and {white}")
    return Image.fromarray(np.rint(grey * np.float32(255 / white)).astype(np.uint8))


def _square(image: Image.Image, size: int, resize: str) -> Image.Image:
    width, height = image.size
    if resize == "stretch" or width == height:
        return _scale(image, size, size)
    if resize == "crop":
        side = min(width, height)
        left, top = (width - side) // 2, (height - side) // 2
        return _scale(image.crop((left, top, left + side, top + side)), size, size)
    width, height = (max(1, round(side * size / max(image.size))) for side in image.size)
    canvas = Image.new("RGB", (size, size))
    canvas.paste(_scale(image, width, height), ((size - width) // 2, (size - height) // 2))
    return canvas


def _scale(image: Image.Image, width: int, height: int) -> Image.Image:
    if image.width % width == 0 and image.height % height == 0:
        return image.reduce((image.width // width, image.height // height))
    # A box filter weighs pixels unevenly at other ratios, and makes blocks when it enlarges.
    return image.resize((width, height), Image.Resampling.BILINEAR)
