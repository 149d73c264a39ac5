"""A real client's files about what it has sent: each batch's record, and each noisy reply."""

from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from drod._utils.files import make_private_folder
from drod.data.dataset import Integers
from drod.data.names import rows_by_name
from drod.frozen.photos import BatchRecord
from drod.runs.array_file import read_arrays, write_arrays
from drod.runs.client_folder import NOISY_FOLDER

BATCHES_FOLDER = "batches"
BATCH_FORMATS = (1, 2)
"""The last is written. The first had no corrections."""

NOISY_FORMATS = (1, 2)
"""In the first, a reply's arrays also had those of the replies that it includes."""

Record = TypeVar("Record")


class NoisyReply(NamedTuple):
    """Sums that were sent with noise. Fresh noise on the same photos would spend their budget again."""

    classes: tuple[str, ...]
    sums: Integers
    """[classes, the largest tier's features]"""
    keys: Integers
    """`Photos.keys` of its photos."""
    includes: tuple[str, ...] = ()
    """The earlier replies, which the server's totals lacked, that were sent along with it."""

    basis: str = ""
    """The `basis_of_noise` of its run, if that was kept."""


@dataclass(frozen=True, eq=False)
class Shelf(MutableMapping[str, Record]):
    """A folder with a file for each name. Reading a name that it lacks raises an error for the user."""

    folder: Path
    read: Callable[[Path], Record]
    write: Callable[[Path, Record], None]

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def __getitem__(self, name: str) -> Record:
        return self.read(self.path(name))

    def __setitem__(self, name: str, record: Record) -> None:
        make_private_folder(self.folder)
        self.write(self.path(name), record)

    def __delitem__(self, name: str) -> None:
        self.path(name).unlink()

    def __contains__(self, name: object) -> bool:
        return self.path(str(name)).exists()

    def __iter__(self) -> Iterator[str]:
        return (path.stem for path in sorted(self.folder.glob("[!.]*.safetensors")))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def batch_records(client_folder: Path) -> Shelf[BatchRecord]:
    return Shelf(client_folder / BATCHES_FOLDER, _read_batch, _write_batch)


def noisy_replies(client_folder: Path) -> Shelf[NoisyReply]:
    return Shelf(client_folder / NOISY_FOLDER, _read_reply, _write_reply)


def _write_batch(path: Path, record: BatchRecord) -> None:
    write_arrays(path, BATCH_FORMATS[-1], {}, record._asdict())


def _read_batch(path: Path) -> BatchRecord:
    hint = "It says which images were learnt. Restore it, or enrol this client anew under another name."
    return BatchRecord(**read_arrays(path, BATCH_FORMATS, hint)[1])


def _write_reply(path: Path, reply: NoisyReply) -> None:
    header = {"classes": reply.classes, "includes": reply.includes, "basis": reply.basis}
    write_arrays(path, NOISY_FORMATS[-1], header, {"sums": reply.sums, "keys": reply.keys})


def _read_reply(path: Path) -> NoisyReply:
    header, arrays = read_arrays(
        path, NOISY_FORMATS, "Restore it, or its photos would be sent a second time."
    )
    classes = tuple(header["classes"])
    reply = NoisyReply(
        classes, arrays["sums"], arrays["keys"], tuple(header["includes"]), header.get("basis", "")
    )
    if header["format"] > 1:
        return reply
    earlier = {
        name: _read_reply(path.with_stem(name)) for name in reply.includes if path.with_stem(name).exists()
    }
    earlier |= {
        name: _read_reply(path.with_stem(name)) for part in earlier.values() for name in part.includes
    }
    for part in earlier.values():
        sums = reply.sums - rows_by_name(part.sums, part.classes, classes)
        reply = reply._replace(sums=sums, keys=np.setdiff1d(reply.keys, part.keys))
    return reply._replace(includes=tuple(earlier))
