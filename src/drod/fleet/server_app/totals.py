"""The secure totals that a server keeps on disk, so that it never asks for one a second time.

Two totals of the same replies, one of them without some client, would give that client's away.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from pydantic import BaseModel

from drod.exchange.transport import SecureTotal
from drod.privacy.fixed_point import FixedPoint
from drod.privacy.protocol import Group
from drod.runs.array_file import read_arrays, write_arrays

TOTAL_FORMAT = 1
TOTALS_FOLDER = "checkpoint/totals"

# The server writes a round's checkpoint during the next round, so it may go back to the start of the last.
_ROUNDS_BACK = 2


@dataclass(frozen=True)
class Masking:
    """What it takes to open a masked total."""

    group: Group
    sharers: list[str]
    codes: dict[str, FixedPoint]


class StoredTotal(NamedTuple):
    total: SecureTotal
    masking: Masking | None = None
    """Set while the total's arrays are masked."""


class Totals(Protocol):
    """Where the totals of one run are kept."""

    def name_of_photos(self, usual: str, tier: int | None) -> str:
        """The name for a total of photos that are sent once, in one `tier` or in all."""

    def read(self, name: str) -> StoredTotal | None: ...

    def write(self, name: str, stored: StoredTotal) -> None: ...

    def forget_before(self, elapsed: int) -> None:
        """Delete those that no checkpoint can need in that round."""


class _Header(BaseModel):
    offered: int
    contributors: list[str]
    missed: list[str]
    classes: tuple[str, ...]
    masking: Masking | None


@dataclass(frozen=True)
class TotalFiles:
    """A file for each total. These are the `Totals` of a single run."""

    folder: Path

    def name_of_photos(self, usual: str, tier: int | None) -> str:
        return usual

    def read(self, name: str) -> StoredTotal | None:
        if not (path := self.path(name)).exists():
            return None
        stored, arrays = read_arrays(path, TOTAL_FORMAT, "Restore it: no client will send that again.")
        header = _Header.model_validate(stored["total"])
        total = SecureTotal(header.offered, header.contributors, header.missed, header.classes, arrays)
        return StoredTotal(total, header.masking)

    def write(self, name: str, stored: StoredTotal) -> None:
        header = _Header(**vars(stored.total), masking=stored.masking)
        write_arrays(
            self.path(name), TOTAL_FORMAT, {"total": header.model_dump(mode="json")}, stored.total.arrays
        )

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def forget_before(self, elapsed: int) -> None:
        for path in self.folder.glob("[0-9a-f]*.safetensors"):
            _, of_round, *_ = path.name.split("-")
            if int(of_round) < elapsed - _ROUNDS_BACK:
                path.unlink()

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
