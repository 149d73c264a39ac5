"""What decoding leaves out of an image, where that may be what tells the classes apart."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from drod.data.catalog import MAX_PIXELS, Picture
from drod.data.decode import quiet_pillow

if TYPE_CHECKING:
    from PIL.Image import Image

_SAMPLE = 48
_MANY = 0.1
_SAMPLES_PER_PIXEL = 277  # TIFF's tag
_AS_RGB = "If those tell the classes apart, save the three that matter most as one RGB image."
_PAGES = f"have several pages or frames, and only the first is read. {_AS_RGB}"
_BANDS = f"have more bands than red, green and blue, and the others are left out. {_AS_RGB}"
_ALPHA = (
    "have a last band that is read as transparency, but is seldom opaque or clear. If it is a measurement, "
    "such as infrared or depth, it washes the others out. Save the three bands that matter most as RGB."
)


def discarded_warnings(pictures: Iterable[Picture]) -> list[str]:
    """Going by a sample: from all over a list, or from the start of a stream."""
    step = len(pictures) // _SAMPLE + 1 if isinstance(pictures, Sequence) else 1
    with quiet_pillow():
        losses = Counter(map(_loss, islice(pictures, 0, step * _SAMPLE, step)))
    return [
        f"{'The' if count == losses.total() else 'Many'} images {loss}"
        for loss, count in losses.items()
        if loss and count >= _MANY * losses.total()
    ]


def _loss(picture: Picture) -> str:
    from drod.data.pixels import open_image

    if isinstance(picture, np.ndarray):
        return _ALPHA * (picture.shape[2:] in ((2,), (4,)) and _is_measurement(picture[..., -1]))
    # Decoding reports a damaged file, on which Pillow raises errors of many kinds.
    with suppress(Exception), open_image(picture) as image:
        if getattr(image, "tag_v2", {}).get(_SAMPLES_PER_PIXEL, 0) > len(image.getbands()):
            return _BANDS
        has_alpha = image.mode in ("RGBA", "LA") and image.width * image.height <= MAX_PIXELS // 8
        if has_alpha and _is_measurement(np.asarray(image.getchannel("A"))):
            return _ALPHA
        return _PAGES * _has_second_page(image)
    return ""


def _is_measurement(band: np.ndarray) -> bool:
    """True transparency is all or nothing, except along outlines."""
    return bool(((band > 0) & (band < 255)).mean() > 0.5)


def _has_second_page(image: "Image") -> bool:
    """A page of another size is a preview, and so is whatever follows a phone's photo."""
    if image.format == "HEIF" or not getattr(image, "is_animated", False):
        return False
    size = image.size
    image.seek(1)
    return image.size == size
