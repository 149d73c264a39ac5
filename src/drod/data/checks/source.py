"""A source's readable images as one sequence, the training images first."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from drod._utils.errors import listing
from drod.data.catalog import Catalog, TooManySkippedError, require_few_skipped
from drod.data.dataset import RECORD, Fault, Integers, Records
from drod.data.decode import is_readable

_MOST_NAMED = 10


@dataclass(frozen=True, eq=False)
class Decoded:
    catalog: Catalog
    records: Sequence[Records]
    """Of each part, unreadable images included. They are mapped from disk, and so are never joined."""
    rows: Integers
    """[N]: each readable image's row in the catalog."""
    labels: Integers
    """[N] indices into the catalog's classes."""

    @classmethod
    def of(cls, catalog: Catalog, records: Sequence[Records]) -> "Decoded":
        rows = np.flatnonzero(np.concatenate([is_readable(own) for own in records]))
        index = {name: number for number, name in enumerate(catalog.classes)}
        labels = np.array([index[name] for part in catalog.parts() for name in part.labels], np.int64)
        return cls(catalog, records, rows, labels[rows])

    @property
    def first_part(self) -> int:
        """How many of the images are in the first part."""
        return int(np.searchsorted(self.rows, len(self.records[0])))

    def field(self, name: str) -> np.ndarray:
        return np.concatenate([own[name] for own in self.records])[self.rows]

    def thumbnails(self, images: Integers) -> NDArray[np.uint8]:
        rows, found = self.rows[images], np.empty((len(images), *RECORD["thumbnail"].shape), np.uint8)
        for own in self.records:
            if (inside := (rows >= 0) & (rows < len(own))).all():
                return own["thumbnail"][rows]
            found[inside] = own["thumbnail"][rows[inside]]
            rows = rows - len(own)
        return found

    def name(self, image: int) -> str:
        return self.catalog.name_of(int(self.rows[image]))

    def faults(self) -> list[tuple[str, Fault]]:
        """The name and the fault of every image that has one, readable or not."""
        codes = np.concatenate([own["fault"] for own in self.records])
        return [(self.catalog.name_of(row), Fault(codes[row])) for row in np.flatnonzero(codes).tolist()]


def fault_warnings(faults: Sequence[tuple[str, Fault]], total: int, max_skipped: float | None) -> list[str]:
    """Name the files that are left out or cut short.

    Raises if more than `max_skipped` of the `total` are unreadable, or with None, if all are.
    """
    lost = [(name, fault) for name, fault in faults if fault > Fault.CUT_SHORT]
    cut = [name for name, fault in faults if fault == Fault.CUT_SHORT]
    to_stop = "" if max_skipped is None else " To stop at any such file, set data.max_skipped=0."
    warnings = []
    if lost:
        require_few_skipped(cannot_read(lost), len(lost), total, 1 if max_skipped is None else max_skipped)
        warnings.append(
            f"{len(lost):,} of {total:,} images are unreadable, and are left out: {_named(lost)}.{to_stop}"
        )
    if cut:
        fault = f"{len(cut):,} of {total:,} images lack their last bytes"
        if max_skipped == 0:
            raise TooManySkippedError(f"{fault}: {listing(cut)}. Copy them again, or raise data.max_skipped.")
        warnings.append(f"{fault}, and are read as far as they go: {listing(cut)}.{to_stop}")
    return warnings


def cannot_read(faults: Sequence[tuple[str, Fault]]) -> str:
    return f"Cannot read {_named(faults)}.\nSave such files again as JPEG or PNG, or remove them."


def _named(faults: Sequence[tuple[str, Fault]]) -> str:
    more = ["and more"] if len(faults) > _MOST_NAMED else []
    return "; ".join([*(f"{name} ({fault})" for name, fault in faults[:_MOST_NAMED]), *more])
