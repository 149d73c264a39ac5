"""Decodes one image to an upright square of 8-bit RGB."""

import io
import struct
from contextlib import suppress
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
    image = upright_rgb(picture)
    return np.asarray(_square(image, size, resize)), key_of(struct.pack("<II", *image.size), image.tobytes())


def upright_rgb(picture: Picture) -> Image.Image:
    if isinstance(picture, np.ndarray):
        return _as_rgb(Image.fromarray(picture))
    if isinstance(picture, Encoded):
        return _read(io.BytesIO(picture.content), picture.name)
    if picture.is_fifo():  # opening one would wait for a writer
        raise UnreadableError(f"{picture} (a pipe, not a file)")
    return _read(picture, str(picture))


def looks_like_an_image(path: Path) -> bool:
    try:
        with _open(path):
            return True
    except (UnidentifiedImageError, ValueError):
        return False
    except (OSError, Image.DecompressionBombError):  # decoding it will report the cause
        return True


def _open(file: Path | io.BytesIO) -> Image.Image:
    Image.init()
    return Image.open(file, formats=[known for known in _FORMATS if known in Image.OPEN])


def _read(file: Path | io.BytesIO, name: str) -> Image.Image:
    try:
        with _open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(_TOO_LARGE)
            image.load()
            # Cameras write malformed EXIF often. Like a viewer, turn the picture if we can, and go on.
            with suppress(SyntaxError, ValueError, TypeError, struct.error):
                ImageOps.exif_transpose(image, in_place=True)
            return _as_rgb(image)
    except UnidentifiedImageError as error:
        raise UnreadableError(f"{name} (damaged, or in a format that drod does not read)") from error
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
    # Keeping the high byte is what Pillow does with 16-bit colour.
    return Image.fromarray((np.rint(grey * 255) if white == 1 else grey // 256).astype(np.uint8))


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
