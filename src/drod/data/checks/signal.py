"""Whether cropping, flipping or the scale of deep images would destroy what tells the classes apart."""

from collections.abc import Iterable, Sequence

import numpy as np

from drod._utils.errors import listing
from drod.data.checks.intensity import intensity_warnings, range_text
from drod.data.checks.source import Decoded
from drod.data.dataset import Integers
from drod.data.names import words
from drod.data.partition import positions_of
from drod.settings.data import DataSettings

FEWEST_TO_COMPARE = 8
"""The images that a class needs for the check of mirror images."""

_WIDE = 1.6  # past 3:2 photos, short of 16:9 video
_NEARLY_BLACK = 16
_MOST_COMPARED = 1024
_OPPOSITES = (
    ("left", "right"),
    ("l", "r"),
    ("east", "west"),
    ("cw", "ccw"),
    ("clockwise", "counterclockwise"),
    ("clockwise", "anticlockwise"),
)


def signal_warnings(decoded: Decoded, settings: DataSettings, known_classes: Sequence[str] = ()) -> list[str]:
    warnings = intensity_warnings(decoded.field, settings.intensity_range)
    if own := decoded.catalog.own_range:
        warnings.append(
            "The arrays' scale is guessed from their values, so other files and devices may get another. "
            f"To fix it, set data.intensity_range={range_text(own)}."
        )
    sample = decoded.thumbnails(np.arange(0, len(decoded.rows), len(decoded.rows) // 64 + 1))
    if not warnings and (low := int(sample.min())) + _NEARLY_BLACK > (high := int(sample.max())):
        warnings.append(
            f"The images are nearly {'black' if high < _NEARLY_BLACK else 'blank'}, with values from {low} "
            f"to {high} of 255. data.intensity_range can stretch grey files of 16 bits, and arrays. "
            "Stretch others before saving them."
        )
    if settings.resize == "crop" and (lost := lost_to_cropping(decoded)):
        warnings.append(
            f"Many images are wide or tall, and cropping to the centre drops {lost:.0%} of each. If the "
            "subject can be near the edge, set data.resize to stretch or pad."
        )
    return warnings + flip_warnings(mirror_classes(decoded, known_classes) if settings.flip else [])


def flip_warnings(pairs: Sequence[tuple[str, str]]) -> list[str]:
    warning = (
        f"These classes look like mirror images of each other, which random flips mix up: "
        f"{listing(' and '.join(pair) for pair in pairs)}. Set data.flip=false."
    )
    return [warning] * bool(pairs)


def lost_to_cropping(decoded: Decoded) -> float:
    """The share that a central square loses of a typical wide or tall image. 0 unless a third are such."""
    sides = np.sort([decoded.field("width"), decoded.field("height")], axis=0)
    ratios = sides[1] / sides[0]
    wide = ratios[ratios > _WIDE]
    return float(1 - 1 / np.median(wide)) if 3 * len(wide) > len(ratios) else 0


def mirror_classes(decoded: Decoded, known_classes: Sequence[str] = ()) -> list[tuple[str, str]]:
    """Pairs of classes that a left-right flip turns into each other, going by their names or their images."""
    classes = decoded.catalog.classes
    by_images = [(classes[one], classes[other]) for one, other in _mirrored_images(decoded)]
    return _in_order([*mirror_names([*known_classes, *classes]), *by_images])


def mirror_names(classes: Iterable[str]) -> list[tuple[str, str]]:
    by_words = {tuple(words(name)): name for name in classes}
    pairs = {
        (name, by_words[mirrored])
        for own, name in by_words.items()
        for one, other in _OPPOSITES
        if one in own
        and (mirrored := tuple(other if word == one else word for word in own)) in by_words
        and (len(one) > 1 or len(own) > 1 or len(by_words) < 4)
    }
    if {"b", "d", "p", "q"} <= set(by_words.values()):
        pairs |= {("b", "d"), ("p", "q")}
    return _in_order(pairs)


def _in_order(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return sorted({(min(pair), max(pair)) for pair in pairs})


def _mirrored_images(decoded: Decoded) -> list[tuple[int, int]]:
    """Pairs of labels whose images have their nearest neighbour in the other class once they are flipped."""
    count = len(decoded.catalog.classes)
    if (each := min(32, _MOST_COMPARED // count)) < FEWEST_TO_COMPARE:
        return []
    samples = [
        spread(own, each) for own in positions_of(decoded.labels, count) if len(own) >= FEWEST_TO_COMPARE
    ]
    if len(samples) < 2:
        return []
    images = np.concatenate(samples)
    labels, pixels = decoded.labels[images], decoded.thumbnails(images).astype(np.float32)
    pixels -= pixels.mean(axis=(1, 2, 3), keepdims=True)
    pixels /= np.sqrt(np.square(pixels).sum(axis=(1, 2, 3), keepdims=True)) + 1
    plain = pixels.reshape(len(images), -1)

    moved = np.zeros((count, count))
    for sign, view in ((-1, pixels), (1, pixels[:, :, ::-1])):
        similarity = view.reshape(len(images), -1) @ plain.T
        np.fill_diagonal(similarity, -1)
        np.add.at(moved, (labels, labels[similarity.argmax(axis=1)]), sign)
    sizes = np.bincount(labels, minlength=count)[:, None]
    is_clear = moved > np.maximum(0.4 * sizes, 2 * np.sqrt(sizes))
    return [(one, other) for one, other in np.argwhere(is_clear & is_clear.T).tolist() if one < other]


def spread(rows: Integers, count: int) -> Integers:
    """At most `count` of `rows`, evenly spaced."""
    return rows if len(rows) <= count else rows[np.arange(count) * len(rows) // count]
