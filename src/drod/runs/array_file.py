"""Named arrays and a JSON header in one safetensors file, with a format version and a checksum."""

import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from drod._utils.errors import DrodError
from drod._utils.files import replacing, require_format

# One key, because safetensors writes several in no fixed order, and equal runs should give equal files.
_KEY = "drod"


class Framework(NamedTuple):
    """How to handle NumPy's arrays, or PyTorch's tensors. The files are the same."""

    name: str
    save: Callable[[dict[str, Any], dict[str, str]], bytes]
    copy: Callable[[Any], Any]
    as_bytes: Callable[[Any], np.ndarray]


NUMPY = Framework("np", safetensors.numpy.save, np.copy, lambda array: array.reshape(-1).view(np.uint8))


def write_arrays(
    path: Path, version: int, header: dict[str, Any], arrays: dict[str, Any], framework: Framework = NUMPY
) -> None:
    """Replace `path` atomically. `arrays` must be contiguous."""
    header = {"format": version, **header}
    metadata = {_KEY: json.dumps(header | {"crc32": _checksum(header, arrays, framework)})}
    with replacing(path) as partial:
        partial.write_bytes(framework.save(arrays, metadata))


def read_arrays(
    path: Path, version: int | tuple[int, ...], hint: str, framework: Framework = NUMPY
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header and the arrays, of a file that has `version`, or one of several, as its format.

    `hint` tells the user what to do about a damaged file.
    """
    try:
        with safe_open(path, framework=framework.name) as file:
            header = json.loads((file.metadata() or {})[_KEY])
            # Copied out of the file's mapping: for their alignment, and so that the file can be replaced.
            arrays = {name: framework.copy(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
        known = version if isinstance(version, tuple) else (version,)
        if header["format"] not in known:
            require_format(path, header["format"], known[-1])
        if header.pop("crc32") != _checksum(header, arrays, framework):
            raise ValueError("wrong checksum")
    except OSError as error:
        raise DrodError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DrodError(f"{path} is damaged, or is not drod's. {hint}") from error
    return header, arrays


def read_header(path: Path) -> dict[str, Any]:
    """The header alone, unchecked. It is empty for a file that `read_arrays` would refuse outright."""
    try:
        with safe_open(path, framework=NUMPY.name) as file:
            return dict(json.loads((file.metadata() or {})[_KEY]))
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, RecursionError):
        return {}


def _checksum(header: dict[str, Any], arrays: dict[str, Any], framework: Framework) -> int:
    checksum = zlib.crc32(json.dumps(header).encode())
    for name, array in sorted(arrays.items()):
        dtype = str(array.dtype).removeprefix("torch.")
        checksum = zlib.crc32(f"{name}{tuple(array.shape)}torch.{dtype}".encode(), checksum)
        checksum = zlib.crc32(framework.as_bytes(array).data, checksum)
    return checksum
