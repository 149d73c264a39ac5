"""Decoded images with their labels, whatever format they came in."""

import hashlib
import json
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drod.data.names import text_keys

Images = NDArray[np.uint8]
"""[N, S, S, 3], in RGB order. May be a read-only memory map."""
Integers = NDArray[np.int64]
Keys = NDArray[np.uint64]
Mask = NDArray[np.bool_]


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


class Labelled(NamedTuple):
    images: Images
    labels: Integers
    """[N] indices into `classes`."""
    classes: tuple[str, ...]
    note: str
    """A sentence that tells the user which split was read."""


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
