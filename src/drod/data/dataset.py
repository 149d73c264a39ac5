"""Decoded images with their labels, whatever format they came in."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drod.data.catalog import MAX_PIXELS
from drod.data.names import text_keys

Images = NDArray[np.uint8]
"""[N, S, S, 3], in RGB order. May be a read-only memory map."""
Integers = NDArray[np.int64]
Keys = NDArray[np.uint64]
Mask = NDArray[np.bool_]
Range = tuple[float, ...]
"""The values of black and of white in images of more than 8 bits, or () for their type's whole range."""

THUMBNAIL_SIDE = 16
RECORD = np.dtype(
    [
        ("key", "<u8"),
        ("width", "<u4"),
        ("height", "<u4"),
        ("fault", "u1"),  # a `Fault`
        ("white", "<f4"),  # the default value of white in an image of more than 8 bits, and 0 in others
        ("low", "<f4"),  # such an image's darkest and brightest value, stray pixels aside
        ("high", "<f4"),
        ("thumbnail", "u1", (THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)),  # of the whole image, stretched
    ]
)
Records = NDArray[np.void]
"""[N] of `RECORD`: what decoding found out about each image. Image size and cropping do not change it."""

SIGNATURE = np.dtype(
    [
        ("key", "<u8"),
        ("hash", "<u8", 2),  # perceptual, of 128 bits
        ("edges", "<u8", (2, 4)),  # a bit for each rising and each falling edge of the thumbnail
        ("needed", "<f8"),  # how closely a near-copy's edges must correlate
        ("turned_hash", "<u8", 2),  # the same for the image in a pose that its flips and turns share
        ("turned_edges", "<u8", (2, 4)),
    ]
)
Signatures = NDArray[np.void]
"""[N] of `SIGNATURE`: enough to recognise an image without keeping it. A hash of 0 matches nothing."""

FIRST_SIGNATURE_BYTES = 96
"""What earlier releases stored of each, which lacks the turned image."""


def as_signatures(stored: Iterable[bytes]) -> Signatures:
    return np.frombuffer(b"".join(one.ljust(SIGNATURE.itemsize, b"\0") for one in stored), SIGNATURE)


class Seen(NamedTuple):
    """The images that a run, and the runs that it extends, trained on and scored."""

    trained: Signatures
    scored: Signatures


class Fault(IntEnum):
    """What is wrong with an image file. All but the first two make it unreadable."""

    NONE = 0
    CUT_SHORT = 1
    DAMAGED = 2
    TOO_LARGE = 3
    NO_ACCESS = 4

    def __str__(self) -> str:
        return (
            "",
            "lacks its last bytes",
            "damaged, or in a format that drod does not read",
            f"over the limit of {MAX_PIXELS // 10**6} million pixels or 1 GB, or too large to decode here",
            "missing, or not open to this user",
        )[self]


@dataclass(frozen=True, eq=False)
class Split:
    """N images, with the label, client, task and group of each."""

    images: Images
    labels: Integers
    """[N] indices into `Dataset.classes`."""
    keys: Keys
    """[N] hashes of the images' pixels before resizing, which no file name or format changes."""
    clients: Integers | None = None
    """[N] indices into `Dataset.clients`, or −1 for a test image that names none."""
    tasks: Integers | None = None
    """[N] indices into `Dataset.tasks`, or −1 for a test image that names none."""
    groups: Keys | None = None
    """[N] hashes of the groups' names. An image outside every group has its own key here."""
    signatures: Signatures | None = None
    rows: Integers | None = None
    """[N]: each image's row in its source's catalog."""


@dataclass(frozen=True, eq=False)
class Dataset:
    train: Split
    test: Split
    classes: tuple[str, ...]
    fingerprint: str
    """A hash of the content. It does not depend on the files' location or order."""
    notes: tuple[str, ...] = ()
    """What we decided or left out while reading, for the caller to show."""
    clients: tuple[str, ...] = ()
    """The clients that the source names, if it names any."""
    tasks: tuple[str, ...] = ()
    """The tasks that the source names, if it names any, in order of arrival."""
    warnings: tuple[str, ...] = ()
    """What may make the results wrong. They stay with the results."""
    layout: str = ""
    """Where the labels come from, in a few words."""
    per_photo: bool = False
    """Whether each image's split, task and client must depend on that image alone."""
    name_of: Callable[[int], str] = str
    """Takes a row of the catalog."""

    def path(self, split: Split, image: int) -> str:
        """Of an image's file, or else its place in the source."""
        return self.name_of(int(image if split.rows is None else split.rows[image]))


def fingerprint(
    splits: tuple[Split, ...], classes: tuple[str, ...], clients: tuple[str, ...], preprocessing: object
) -> str:
    digest = hashlib.sha256(json.dumps([preprocessing, [len(split.keys) for split in splits]]).encode())
    for split in splits:
        columns = [split.keys, text_keys(classes)[split.labels]]
        if split.clients is not None:
            columns.append(text_keys((*clients, ""))[split.clients])
        columns += [column.astype(np.uint64) for column in (split.tasks, split.groups) if column is not None]
        table = np.stack(columns)
        digest.update(table[:, np.lexsort(table)].astype("<u8").tobytes())
    return digest.hexdigest()[:16]
