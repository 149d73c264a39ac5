"""`checkpoint/held_out.*`: the images that a run is scored on, kept for `extend`, `evaluate` and `export`."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np

from drod._utils.errors import DrodError
from drod._utils.files import replacing
from drod.data import Scenario
from drod.data.dataset import SIGNATURE, Images, Seen
from drod.data.mapped import in_chunks
from drod.data.scenario import HeldOut
from drod.runs.array_file import read_arrays, write_arrays

# The pixels have a file of their own, which can be mapped, because they need not fit in memory.
PIXELS_FILE = Path("checkpoint", "held_out.npy")
LABELS_FILE = Path("checkpoint", "held_out.safetensors")
HELD_OUT_FORMAT = 1
SEEN_FILE = Path("checkpoint", "seen.safetensors")
"""The signatures of the images that were trained on and scored. Version 0.1.0 did not write it."""
SEEN_FORMAT = 1

_HINT = "Delete the run's report.html, and repeat its command to write it again."


def write_held_out(folder: Path, scenario: Scenario) -> None:
    with replacing(folder / PIXELS_FILE) as partial, partial.open("wb") as file:
        images = scenario.scored_images
        np.lib.format.write_array_header_1_0(
            file, {"descr": "|u1", "fortran_order": False, "shape": images.shape}
        )
        file.writelines(chunk.data for chunk in in_chunks(images))
    header: dict[str, Any] = {
        "tasks": len(scenario.scored_by_task),
        "pixels_crc32": _checksum(scenario.scored_images),
    }
    arrays = {f"task{task}": rows for task, rows in enumerate(scenario.scored_by_task)}
    if scenario.scored_clients:
        names, arrays["clients"] = np.unique(scenario.scored_clients, return_inverse=True)
        header["clients"] = names.tolist()
    labels = np.ascontiguousarray(scenario.scored_labels)
    write_arrays(folder / LABELS_FILE, HELD_OUT_FORMAT, header, arrays | {"labels": labels})
    if seen := scenario.seen():
        words = {name: np.ascontiguousarray(own).view("<u8") for name, own in seen._asdict().items()}
        write_arrays(folder / SEEN_FILE, SEEN_FORMAT, {}, words)


def read_seen(folder: Path) -> Seen | None:
    if not (folder / SEEN_FILE).is_file():
        return None
    words = read_arrays(folder / SEEN_FILE, SEEN_FORMAT, _HINT)[1]
    return Seen(*(words[name].view(SIGNATURE) for name in Seen._fields))


def has_held_out(folder: Path) -> bool:
    return (folder / PIXELS_FILE).is_file() and (folder / LABELS_FILE).is_file()


def read_held_out(folder: Path) -> HeldOut:
    if not has_held_out(folder):
        raise DrodError(f"{folder} has lost its held-out images, {PIXELS_FILE}. {_HINT}")
    header, arrays = read_arrays(folder / LABELS_FILE, HELD_OUT_FORMAT, _HINT)
    try:
        images = np.asarray(np.lib.format.open_memmap(folder / PIXELS_FILE, "r"))
        if _checksum(images) != header["pixels_crc32"]:
            raise ValueError("wrong checksum")
    except (OSError, ValueError) as error:
        raise DrodError(f"{folder / PIXELS_FILE} is damaged. {_HINT}") from error
    by_task = tuple(arrays[f"task{task}"] for task in range(header["tasks"]))
    clients = tuple(header["clients"][client] for client in arrays.get("clients", ()))
    return HeldOut(images, arrays["labels"], by_task, clients)


def _checksum(images: Images) -> int:
    checksum = zlib.crc32(f"{images.shape}{images.dtype}".encode())
    for chunk in in_chunks(images):
        checksum = zlib.crc32(chunk.data, checksum)
    return checksum
