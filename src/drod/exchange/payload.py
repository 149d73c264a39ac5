"""The named arrays that travel with a message.

Within one process they can be PyTorch's tensors, which then stay on their device. Importing this module
needs no PyTorch.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np

from drod.privacy.fixed_point import Arrays

if TYPE_CHECKING:
    from torch import Tensor

Payload: TypeAlias = Mapping[str, "np.ndarray | Tensor"]
Values = TypeVar("Values")


def to_arrays(payload: Payload) -> Arrays:
    return {name: _to_array(values) for name, values in payload.items()}


def byte_count(payload: Payload) -> int:
    return sum(values.nbytes for values in payload.values())


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Mapping[str, Values]) -> dict[str, Values]:
    """The arrays that `prefixed` gave that `prefix`, under their own names."""
    start = f"{prefix}/"
    return {name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)}


def has_shapes(arrays: Arrays, shapes: Mapping[str, tuple[Sequence[int], str]]) -> bool:
    """Whether `arrays` are exactly those that `shapes` gives a shape and a type."""
    return {name: (array.shape, array.dtype.name) for name, array in arrays.items()} == shapes


def is_like(arrays: Arrays, expected: Arrays) -> bool:
    """Whether `arrays` have the names, shapes and types of `expected`."""
    return has_shapes(arrays, {name: (array.shape, array.dtype.name) for name, array in expected.items()})


def _to_array(values: "np.ndarray | Tensor") -> np.ndarray:
    if isinstance(values, np.ndarray):
        return values
    # NumPy has no bfloat16, and float32 holds it exactly.
    return (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy(force=True)
