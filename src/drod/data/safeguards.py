"""The settings that keep cropping, flipping and scaling from destroying what tells the classes apart."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from drod._utils.display import Display
from drod.data.catalog import Catalog, Part
from drod.data.checks.intensity import better_range
from drod.data.checks.signal import lost_to_cropping, mirror_classes, spread
from drod.data.checks.source import Decoded
from drod.data.dataset import Range
from drod.data.decode import decode_all, quiet_pillow
from drod.data.formats import open_source
from drod.data.partition import positions_of
from drod.settings.data import DataSettings

FOR_UNSEEN_IMAGES: dict[str, Any] = {"data.resize": "stretch", "data.flip": False}
"""These lose nothing, whatever the images are."""

_SAMPLE = 24
_MOST_CHECKED = 512
_PIXELS_TO_CHECK = 10**8
_ROWS_OF_A_STREAM = 4096


class Sampled(NamedTuple):
    side: int
    """The median of the shorter sides."""
    are_grey: bool
    most_pixels: int


def safeguards(settings: DataSettings, display: Display, known_classes: Sequence[str] = ()) -> dict[str, Any]:
    """The dotted settings that the source needs, if any. `known_classes` are an extended run's."""
    if settings.source in ("cifar10", "cifar100"):  # known, so that planning downloads nothing
        return {}
    catalog = open_source(settings, display)
    if not (part := catalog.train):
        return {}
    sampled = sample_images(part)
    chosen = _by_pixels(catalog, part, settings, _PIXELS_TO_CHECK // sampled.most_pixels, known_classes)
    # Grey images whose classes are single characters are writing, which a mirror changes.
    is_writing = sampled.are_grey and all(len(name) == 1 for name in catalog.classes)
    return chosen | {"data.flip": False} if is_writing else chosen


def _by_pixels(
    catalog: Catalog, part: Part, settings: DataSettings, affordable: int, known_classes: Sequence[str]
) -> dict[str, Any]:
    """Check a sample with images of every class. Loading checks the rest, and warns of what this missed."""
    labels = np.unique(
        part.labels[: None if part.has_a_file_each else _ROWS_OF_A_STREAM], return_inverse=True
    )[1]
    count = int(labels.max()) + 1
    budget = max(2 * _SAMPLE, min(affordable, _MOST_CHECKED))
    rows = np.concatenate([spread(own, min(32, budget // count + 1)) for own in positions_of(labels, count)])
    wanted = set(spread(rows, 2 * budget).tolist())
    sample = replace(part, labels=[part.labels[row] for row in sorted(wanted)])

    def decoded(levels: Range) -> Decoded:
        pictures = (
            picture for row, picture in enumerate(islice(part.pictures(), len(labels))) if row in wanted
        )
        records = [batch.records for batch in decode_all(pictures, len(wanted), 1, "crop", Display(), levels)]
        return Decoded.of(replace(catalog, train=sample, test=None), [np.concatenate(records)])

    chosen: dict[str, Any] = {}
    if not len((found := decoded(settings.intensity_range)).rows):  # loading names the unreadable files
        return {}
    if not settings.intensity_range and (levels := catalog.own_range or better_range(found.field)):
        chosen["data.intensity_range"] = list(levels)
        found = decoded(levels)
    if lost_to_cropping(found):
        chosen["data.resize"] = "stretch"
    if mirror_classes(found, known_classes):
        chosen["data.flip"] = False
    return chosen


def sample_images(part: Part) -> Sampled:
    from drod.data.pixels import UnreadableError, upright_rgb

    pictures = part.pictures()
    # Files can be sampled evenly. Reading a stream to its end would take as long as decoding it.
    step = max(1, len(part.labels) // _SAMPLE) if isinstance(pictures, Sequence) else 1
    sides, grey, pixels = [], True, 1
    for picture in islice(pictures, 0, step * _SAMPLE, step):
        with suppress(UnreadableError), quiet_pillow():  # loading names it
            image = upright_rgb(picture).image
            sides.append(min(image.size))
            grey = grey and len({band.tobytes() for band in image.split()}) == 1
            pixels = max(pixels, image.width * image.height)
    return Sampled(sorted(sides)[len(sides) // 2] if sides else 32, grey, pixels)
