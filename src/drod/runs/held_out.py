"""`checkpoint/held_out.*`: the images that a run is scored on, kept for `extend`, `evaluate` and `export`."""

import zlib
from pathlib import Path

import numpy as np
import torch

from drod._utils.errors import DrodError
from drod._utils.files import replacing
from drod.data import Stream
from drod.data.dataset import Images
from drod.data.stream import HeldOut
from drod.runs.tensor_file import read_tensors, snapshot, write_tensors

# The pixels have a file of their own, which can be mapped, because they need not fit in memory.
PIXELS_FILE = Path("checkpoint", "held_out.npy")
LABELS_FILE = Path("checkpoint", "held_out.safetensors")
HELD_OUT_FORMAT = 1

_HINT = "Delete the run's report.html, and repeat its command to write it again."


def write_held_out(folder: Path, stream: Stream) -> None:
    with replacing(folder / PIXELS_FILE) as partial, partial.open("wb") as file:
        np.save(file, stream.scored_images)
    header = {"tasks": len(stream.scored_by_task), "pixels_crc32": _checksum(stream.scored_images)}
    arrays = {f"task{task}": rows for task, rows in enumerate(stream.scored_by_task)}
    tensors = {
        name: torch.tensor(array) for name, array in (arrays | {"labels": stream.scored_labels}).items()
    }
    write_tensors(folder / LABELS_FILE, HELD_OUT_FORMAT, header, snapshot(tensors))


def has_held_out(folder: Path) -> bool:
    return (folder / PIXELS_FILE).is_file() and (folder / LABELS_FILE).is_file()


def read_held_out(folder: Path) -> HeldOut:
    if not has_held_out(folder):
        raise DrodError(f"{folder} has lost its held-out images, {PIXELS_FILE}. {_HINT}")
    header, tensors = read_tensors(folder / LABELS_FILE, HELD_OUT_FORMAT, _HINT)
    try:
        images = np.asarray(np.lib.format.open_memmap(folder / PIXELS_FILE, "r"))
        if _checksum(images) != header["pixels_crc32"]:
            raise ValueError("wrong checksum")
    except (OSError, ValueError) as error:
        raise DrodError(f"{folder / PIXELS_FILE} is damaged. {_HINT}") from error
    by_task = tuple(tensors[f"task{task}"].numpy() for task in range(header["tasks"]))
    return HeldOut(images, tensors["labels"].numpy(), by_task)


def _checksum(images: Images) -> int:
    return zlib.crc32(np.ascontiguousarray(images).data, zlib.crc32(f"{images.shape}{images.dtype}".encode()))
