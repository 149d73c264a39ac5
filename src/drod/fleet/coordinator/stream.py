"""A server's data: no training images, and no others either unless it has a test set."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from drod._utils.errors import DrodError, listing
from drod.data import Dataset, Labelled, Split, Stream
from drod.data.dataset import Images, Integers
from drod.fleet.coordinator.record import FleetRecord, digest
from drod.fleet.laying_out import lay_out
from drod.runs.held_out import has_held_out, read_held_out
from drod.settings.data import DataSettings


def server_stream(data: DataSettings, record: FleetRecord, test_set: Labelled | None) -> Stream:
    if test_set is None:
        no_images = np.zeros((0, data.image_size, data.image_size, 3), np.uint8)
        stream = lay_out(_for_scoring(no_images, np.zeros(0, np.int64), ()), record.plan, 0, None)
        stream = replace(stream, scored_on="validation" if data.validation else "test")
        return replace(stream, fingerprint=record.fingerprint)

    earlier = read_held_out(Path(data.extends)) if data.extends and has_held_out(Path(data.extends)) else None
    stream = lay_out(
        _for_scoring(test_set.images, test_set.labels, test_set.classes), record.plan, 0, earlier
    )
    if not len(stream.scored_labels):
        raise DrodError(
            f"{data.source} has none of the clients' classes: {listing(stream.classes)}. "
            "Name them alike, or leave --data out."
        )
    pixels = np.ascontiguousarray(stream.scored_images).data
    return replace(stream, fingerprint=digest(record.fingerprint.encode(), pixels, stream.scored_labels.data))


def _for_scoring(images: Images, labels: Integers, classes: tuple[str, ...]) -> Dataset:
    keys = np.zeros(len(labels), np.uint64)
    return Dataset(
        Split(images[:0], labels[:0], keys[:0]), Split(images, labels, keys), classes, fingerprint=""
    )
