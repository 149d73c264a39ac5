"""Decodes one image to an upright square of 8-bit RGB."""

import importlib
import importlib.util
import io
import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from drod._utils import machine
from drod.data import thumbnails
from drod.data.catalog import MAX_FILE_BYTES, MAX_JPEG_PIXELS, MAX_PIXELS, MAX_SIDE, Encoded, Picture
from drod.data.dataset import RECORD, Fault, Range
from drod.data.names import key_of

# Pillow can open more, among them EPS, which it reads by handing the file to a PostScript interpreter.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_HEIF_HEADER = re.compile(rb".{4}ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.S)
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_MOST_LOST = 0.1
_BYTES_PER_PIXEL = 20  # of the copies that decoding makes, with room for the rest of the process
_MOST_READS_OF_A_HEADER = 200_000
_STRAY_PIXELS = 0.0005
_BLANK = np.zeros(RECORD["thumbnail"].shape, np.uint8)


class UnreadableError(Exception):
    def __init__(self, fault: Fault) -> None:
        super().__init__(str(fault))
        self.fault = fault


class Upright(NamedTuple):
    """An image in 8-bit RGB, and the fields of its record that only reading it can tell."""

    image: Image.Image
    fault: Fault = Fault.NONE
    white: float = 0
    low: float = 0
    high: float = 0


def decode(
    picture: Picture, size: int, resize: str, intensity_range: Range = ()
) -> tuple[NDArray[np.uint8], tuple[Any, ...]]:
    """Return the picture as [size, size, 3], and the fields of its `RECORD`."""
    square, fields, reduced = decode_without_thumbnail(picture, size, resize, intensity_range)
    return square, (*fields[:-1], thumbnails.of_reduced([reduced])[0])


def decode_without_thumbnail(
    picture: Picture, size: int, resize: str, intensity_range: Range
) -> tuple[NDArray[np.uint8], tuple[Any, ...], thumbnails.Reduced]:
    """As `decode` with a blank thumbnail, and what to make it from. Making many at once is quicker."""
    image, *found = upright_rgb(picture, intensity_range)
    key = key_of(struct.pack("<II", *image.size), content := image.tobytes())
    square = np.asarray(_square(image, size, resize))
    return square, (key, *image.size, *found, _BLANK), thumbnails.reduce(image, content)


def square_of(picture: Picture, size: int, resize: str, intensity_range: Range = ()) -> NDArray[np.uint8]:
    """As `decode`, without the record."""
    return np.asarray(_square(upright_rgb(picture, intensity_range).image, size, resize))


def upright_rgb(picture: Picture, intensity_range: Range = ()) -> Upright:
    if isinstance(picture, np.ndarray):
        return _as_rgb(Image.fromarray(picture), intensity_range)
    try:
        return _read(picture, intensity_range)
    except Image.DecompressionBombError as error:
        raise UnreadableError(Fault.TOO_LARGE) from error
    except MemoryError:  # no fault of the file's, so it must not be cached as one
        raise
    except Exception as error:  # on damaged files, Pillow's decoders raise errors of many kinds
        if isinstance(error, FileNotFoundError | PermissionError):
            raise UnreadableError(Fault.NO_ACCESS) from error
        if "truncated" in str(error) and (completed := _completed_jpeg(picture)):
            return Upright(completed, Fault.CUT_SHORT)
        raise UnreadableError(Fault.DAMAGED) from error


def viewable_rgb(picture: Picture) -> Image.Image:
    """Upright, and a deep image in the range that it fills, since a narrow one would look like one value."""
    image, _, is_deep, low, high = upright_rgb(picture)
    return upright_rgb(picture, (low, high)).image if is_deep and low < high else image


def from_pillow(image: Image.Image) -> NDArray[Any]:
    """An open image as upright pixels: [H, W, 3 or 4] of 8 bits, or [H, W] of more."""
    image = ImageOps.exif_transpose(image)
    if not image.mode.startswith(("I", "F")):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.asarray(image)


def picture_size(picture: Picture) -> tuple[int, int]:
    """Its two sides, from the header alone; or zeros, if decoding is going to report a fault."""
    if isinstance(picture, np.ndarray):
        return picture.shape[1], picture.shape[0]
    # On damaged files, Pillow raises errors of many kinds.
    with suppress(Exception), open_image(picture) as image:
        return image.size
    return 0, 0


def suffix_of(content: bytes) -> str:
    """For a file that holds this image."""
    with open_image(Encoded("", content)) as image:
        return {"JPEG2000": ".jp2"}.get(str(image.format), f".{image.format}".lower())


def looks_like_an_image(path: Path) -> bool:
    try:
        with open_image(path):
            return True
    except (UnidentifiedImageError, SyntaxError, ValueError):
        return False
    except (OSError, Image.DecompressionBombError):  # decoding it will report the cause
        return True


class _Stream(io.BufferedReader):
    """Limits the reads of a header, since Pillow seeks a damaged one's end a byte at a time."""

    reads_left: float = _MOST_READS_OF_A_HEADER

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads_left -= 1
        if self.reads_left < 0:
            raise UnidentifiedImageError("its header has no end")
        return super().read(size)


@contextmanager
def open_image(picture: Path | Encoded) -> Iterator[Image.Image]:
    """The image, of which only the header has been read."""
    if isinstance(picture, Path) and picture.is_fifo():  # opening one would wait for a writer
        raise UnidentifiedImageError
    raw: Any = io.FileIO(picture) if isinstance(picture, Path) else io.BytesIO(picture.content)
    with _Stream(raw) as stream, _identified(stream) as image:
        stream.reads_left = math.inf
        yield image


def _identified(stream: _Stream) -> Image.Image:
    head = stream.peek(12)
    if head.startswith(_JPEG_START):  # `Image.open` refuses the largest, which can be decoded smaller
        from PIL.JpegImagePlugin import JpegImageFile

        return JpegImageFile(stream)
    try:
        return Image.open(stream, formats=_formats())
    except UnidentifiedImageError:
        if not _HEIF_HEADER.match(head):
            raise
    _load_heif_decoder()  # a native library, which only such a file needs
    return Image.open(stream, formats=["HEIF"])


@cache
def _formats() -> tuple[str, ...]:
    Image.init()
    return tuple(known for known in _FORMATS if known in Image.OPEN)


@cache
def _load_heif_decoder() -> None:
    package = "pillow_heif" if importlib.util.find_spec("pillow_heif") else "pi_heif"
    importlib.import_module(package).register_heif_opener()


@cache
def _memory() -> int:
    return machine.memory_bytes()


def _fits(image: Image.Image) -> bool:
    most = min(MAX_PIXELS, _memory() // _BYTES_PER_PIXEL)
    return image.width * image.height <= most and max(image.size) <= MAX_SIDE


def _read(picture: Path | Encoded, intensity_range: Range) -> Upright:
    if isinstance(picture, Path) and picture.stat().st_size > min(MAX_FILE_BYTES, _memory() // 8):
        raise Image.DecompressionBombError
    with open_image(picture) as image:
        # A progressive JPEG is held whole while it is decoded, at any scale.
        most = min(MAX_JPEG_PIXELS, _memory() // 12) if image.info.get("progressive") else MAX_JPEG_PIXELS
        if not _fits(image) and image.width * image.height <= most:
            image.draft(None, (image.width // 4, image.height // 4))  # which only a JPEG heeds
        if not _fits(image):
            raise Image.DecompressionBombError
        image.load()
        # Cameras write malformed EXIF often. Like a viewer, turn the picture if we can, and go on.
        with suppress(SyntaxError, ValueError, TypeError, struct.error):
            ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image, intensity_range)


def _completed_jpeg(picture: Path | Encoded) -> Image.Image | None:
    """A JPEG that ends early, if little of it is lost. The decoder paints the lost blocks mid-grey."""
    with suppress(OSError, ValueError, SyntaxError):
        content = picture.content if isinstance(picture, Encoded) else picture.read_bytes()
        if content.startswith(_JPEG_START):
            image = _read(Encoded("", content + _JPEG_END), ()).image
            if (np.asarray(image) == 128).all(axis=2).mean() <= _MOST_LOST:
                return image
    return None


def _as_rgb(image: Image.Image, intensity_range: Range) -> Upright:
    if image.mode.startswith(("I", "F")):
        return _eight_bit(np.asarray(image), intensity_range)
    if image.has_transparency_data:
        # What lies under a transparent pixel is arbitrary, and viewers show it as white.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return Upright(image if image.mode == "RGB" else image.convert("RGB"))


def _eight_bit(grey: NDArray[Any], intensity_range: Range) -> Upright:
    """Scale deep grey values down. Pillow's own conversion would clip them, leaving a white image."""
    white = 1 if grey.dtype.kind == "f" else 65_535
    sample = grey[:: len(grey) // 128 + 1, :: grey.shape[1] // 128 + 1]
    # Float rasters mark gaps with NaN, or with a value near the end of their type.
    values = np.sort(sample[np.abs(sample.astype(np.float64)) < 1e30])
    stray = round(_STRAY_PIXELS * len(values))
    low, high = (values[stray], values[-1 - stray]) if len(values) else (0, 0)
    if intensity_range:
        black, top = intensity_range
        scaled = np.rint((grey.astype(np.float64) - black) * (255 / (top - black)))
    else:  # keeping the high byte is what Pillow does with 16-bit colour
        scaled = np.rint(grey.clip(0, 1) * 255) if white == 1 else grey // 256
    image = Image.fromarray(np.nan_to_num(scaled).clip(0, 255).astype(np.uint8))
    return Upright(image.convert("RGB"), Fault.NONE, white, low, high)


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
