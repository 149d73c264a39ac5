"""What copies mean for a score: the units that a hold-out must keep whole, and what to tell the user."""

from typing import NamedTuple

import numpy as np

from drod._utils.errors import listing
from drod.data import cache
from drod.data.checks.copies import SEARCH_VERSION, Copies, components, find_copies
from drod.data.checks.source import Decoded
from drod.data.dataset import SIGNATURE, THUMBNAIL_SIDE, Integers, Keys, Mask, Records
from drod.data.names import text_keys

MANY = 0.05
"""From this share of the images on, near-copies are worth a warning even where they do no harm."""

NOTABLE = 0.01
"""Copies in a smaller share of the scored images move a score by under a point, and get only a note."""

_MOST_OF_A_CLASS = 0.75
_FEWEST_IN_A_SCENE = 10
_NAMED = 3
_FEWEST_CACHED = 5000
_COPIES = np.dtype([("clusters", "<i8"), ("pictures", "<i8"), ("signatures", SIGNATURE)])


class Messages(NamedTuple):
    notes: list[str]
    warnings: list[str]

    def add(self, text: str, is_warning: bool) -> None:
        (self.warnings if is_warning else self.notes).append(text)


def copies_in(decoded: Decoded, reader: int) -> Copies:
    # Different images of a few pixels are often alike.
    is_large = np.minimum(decoded.field("width"), decoded.field("height")) >= THUMBNAIL_SIDE
    keys, labels, classes = decoded.field("key"), decoded.labels, decoded.catalog.classes

    def search() -> Records:
        found = find_copies(keys, decoded.thumbnails, labels, classes, is_large, reader)
        records = np.empty(len(keys), _COPIES)
        records["clusters"], records["pictures"], records["signatures"] = found
        return records

    # The keys stand for the pixels, and so for the thumbnails.
    inputs = (np.array([SEARCH_VERSION, reader]), keys, labels, text_keys(classes), is_large)
    records = (
        cache.remembered(inputs, len(keys), _COPIES, search) if len(keys) >= _FEWEST_CACHED else search()
    )
    return Copies(*(records[name].copy() for name in Copies._fields))


def splittable(decoded: Decoded, clusters: Integers) -> tuple[Integers, list[str]]:
    """Break up each cluster of the first part that fills most of a class, which no split could keep whole."""
    labels, keys = decoded.labels[: len(clusters)], decoded.field("key")[: len(clusters)]
    count = len(decoded.catalog.classes)
    _, rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    pairs, sizes = np.unique(clusters[rows] * count + labels[rows], return_counts=True)
    cluster, label = np.divmod(pairs, count)
    share = sizes / np.bincount(labels[rows])[label]
    fills = ((sizes >= _FEWEST_IN_A_SCENE) & (share > _MOST_OF_A_CLASS)) | ((sizes > 1) & (share == 1))
    if not fills.any():
        return clusters, []
    warning = (
        "Most images of these classes are near-copies of each other, so no split can keep them apart: "
        f"{listing(decoded.catalog.classes[number] for number in np.unique(label[fills]))}. If they are "
        "frames of one video or burst, the score is too high. A table's group or split column says which "
        "images belong together."
    )
    return np.where(np.isin(clusters, cluster[fills]), clusters.max() + 1 + inverse, clusters), [warning]


def merged_units(units: Keys, clusters: Integers) -> Keys:
    """Join the `units` [N] that share a cluster. Each takes the lowest key, and the others keep their own."""
    distinct, unit_of = np.unique(units, return_inverse=True)
    _, first, cluster_of = np.unique(clusters, return_index=True, return_inverse=True)
    merged: Keys = distinct[components(len(distinct), unit_of, unit_of[first][cluster_of])[unit_of]]
    return merged


def has_copy(clusters: Integers) -> Mask:
    many: Mask = np.bincount(clusters)[clusters] > 1
    return many


def grouped_text(decoded: Decoded, clusters: Integers) -> str:
    copied = np.flatnonzero(has_copy(clusters))
    return (
        f"{len(copied):,} images are copies or near-copies of each other, in {len(set(clusters[copied])):,} "
        f"sets such as {_examples(decoded, clusters, copied, copied)}. Each set is held out whole or not at "
        "all. To treat only exact copies so, set data.near_copies=ignore."
    )


def report_leaks(
    decoded: Decoded, clusters: Integers, scored: Mask, split: str, hint: str, messages: Messages
) -> None:
    """Count the `scored` images [N] that share a cluster with one of the others."""
    trained = np.flatnonzero(~scored)
    if len(leaked := np.flatnonzero(scored & np.isin(clusters, clusters[trained]))):
        share = len(leaked) / scored.sum()
        messages.add(
            f"{len(leaked):,} of the {scored.sum():,} {split} images ({share:.2%}) are copies or near-copies "
            f"of training images: {_examples(decoded, clusters, leaked, trained)}. They flatter the score. "
            f"{hint}",
            is_warning=share >= NOTABLE,
        )


def with_other_labels(decoded: Decoded, pictures: Integers) -> Integers:
    """The images whose label differs from that of the first image of the same picture."""
    _, first, inverse = np.unique(pictures, return_index=True, return_inverse=True)
    return np.flatnonzero(decoded.labels != decoded.labels[first][inverse])


def report_labels(decoded: Decoded, pictures: Integers, messages: Messages) -> None:
    if not len(conflicts := with_other_labels(decoded, pictures)):
        return
    classes, pairs = decoded.catalog.classes, []
    for image in conflicts[:_NAMED].tolist():
        both = (int(np.argmax(pictures == pictures[image])), image)
        pairs.append(" and ".join(f"{decoded.name(one)} ({classes[decoded.labels[one]]})" for one in both))
    messages.add(
        f"{len(conflicts):,} images are copies of an image with a different label: {'; '.join(pairs)}. "
        "Keep each picture under one label.",
        is_warning=len(conflicts) >= NOTABLE / 10 * len(pictures),
    )


def _examples(decoded: Decoded, clusters: Integers, images: Integers, others: Integers) -> str:
    """A few of `images` from different clusters, each with one of `others` from its cluster."""
    firsts = np.sort(np.unique(clusters[images], return_index=True)[1])[:_NAMED]
    pairs = [
        (image, others[(clusters[others] == clusters[image]) & (others != image)][0])
        for image in images[firsts]
    ]
    return "; ".join(f"{decoded.name(image)} and {decoded.name(other)}" for image, other in pairs)
