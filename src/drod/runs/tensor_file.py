"""Tensors and a JSON header in one safetensors file, with a format version and a checksum."""

import json
import zlib
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from drod._utils.errors import DrodError
from drod._utils.files import replacing, require_format
from drod.nn.tensors import Tensors

# One key, because safetensors writes several in no fixed order, and equal runs should give equal files.
_KEY = "drod"


def snapshot(tensors: Tensors) -> Tensors:
    """Copies that safetensors accepts, and that later work cannot change."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def write_tensors(path: Path, version: int, header: dict[str, Any], tensors: Tensors) -> None:
    """Replace `path` atomically. `tensors` must be a `snapshot`."""
    header = {"format": version, **header}
    metadata = {_KEY: json.dumps(header | {"crc32": _checksum(header, tensors)})}
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, metadata))


def read_tensors(path: Path, version: int, hint: str) -> tuple[dict[str, Any], Tensors]:
    """`hint` tells the user what to do about a damaged file."""
    try:
        with safe_open(path, framework="pt") as file:
            header = json.loads((file.metadata() or {})[_KEY])
            # Cloned out of the file's mapping: for their alignment, and so that the file can be replaced.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        require_format(path, header["format"], version)
        if header.pop("crc32") != _checksum(header, tensors):
            raise ValueError("wrong checksum")
    except OSError as error:
        raise DrodError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DrodError(f"{path} is damaged, or is not drod's. {hint}") from error
    return header, tensors


def _checksum(header: dict[str, Any], tensors: Tensors) -> int:
    checksum = zlib.crc32(json.dumps(header).encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
