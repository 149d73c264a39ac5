"""`checkpoint/held_out.*`: the images that a run is scored on, kept for `extend`, `evaluate` and `export`."""

import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from drod._utils.errors import DrodError
from drod._utils.files import replacing
from drod.data import Scenario
from drod.data.dataset import FIRST_SIGNATURE_BYTES, SIGNATURE, Images, Keys, Mask, Seen, as_signatures
from drod.data.digests import as_keys, digests
from drod.data.mapped import in_chunks
from drod.data.scenario import HeldOut
from drod.runs.array_file import read_arrays, write_arrays

# The pixels have a file of their own, which can be mapped, because they need not fit in memory.
PIXELS_FILE = Path("checkpoint", "held_out.npy")
LABELS_FILE = Path("checkpoint", "held_out.safetensors")
HELD_OUT_FORMAT = 1
SEEN_FILE = Path("checkpoint", "seen.safetensors")
"""The signatures of the images that were trained on and scored. Version 0.1.0 did not write it."""
SEEN_FORMAT = 2

_HINT = "Delete the run's report.html, and repeat its command to write it again."


def write_held_out(folder: Path, scenario: Scenario) -> None:
    _write_images(folder, scenario.held_out)
    if seen := scenario.seen():
        _write_seen(folder, seen)


def forget_held_out(folder: Path, keys: Collection[bytes], signed: Keys) -> None:
    """Delete the held-out images with those `keys`, and the signatures whose own keys are `signed`."""
    if has_held_out(folder) and not (stays := are_not_among(read_held_out(folder).images, keys)).all():
        _write_images(folder, read_held_out(folder).part(stays))
    if seen := read_seen(folder):
        _write_seen(folder, seen_without(seen, signed))


def are_not_among(images: Images, keys: Collection[bytes]) -> Mask:
    return np.array([key not in keys for key in as_keys(digests(images))], bool)


def seen_without(seen: Seen, signed: Keys) -> Seen:
    return Seen(*(signatures[~np.isin(signatures["key"], signed)] for signatures in seen))


def _write_images(folder: Path, held_out: HeldOut) -> None:
    with replacing(folder / PIXELS_FILE) as partial, partial.open("wb") as file:
        images = held_out.images
        np.lib.format.write_array_header_1_0(
            file, {"descr": "|u1", "fortran_order": False, "shape": images.shape}
        )
        file.writelines(chunk.data for chunk in in_chunks(images))
    header: dict[str, Any] = {
        "tasks": len(held_out.by_task),
        "pixels_crc32": _checksum(held_out.images),
    }
    arrays = {f"task{task}": rows for task, rows in enumerate(held_out.by_task)}
    if held_out.clients:
        names, arrays["clients"] = np.unique(held_out.clients, return_inverse=True)
        header["clients"] = names.tolist()
    labels = np.ascontiguousarray(held_out.labels)
    write_arrays(folder / LABELS_FILE, HELD_OUT_FORMAT, header, arrays | {"labels": labels})


def _write_seen(folder: Path, seen: Seen) -> None:
    words = {name: np.ascontiguousarray(own).view("<u8") for name, own in seen._asdict().items()}
    write_arrays(folder / SEEN_FILE, SEEN_FORMAT, {}, words)


def read_seen(folder: Path) -> Seen | None:
    if not (folder / SEEN_FILE).is_file():
        return None
    header, words = read_arrays(folder / SEEN_FILE, (1, SEEN_FORMAT), _HINT)
    size = FIRST_SIGNATURE_BYTES if header["format"] == 1 else SIGNATURE.itemsize
    return Seen(*(as_signatures(words[name].view(f"V{size}").tolist()) for name in Seen._fields))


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
