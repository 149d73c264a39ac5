"""Real numbers as integers modulo 2^32 or 2^64, which is what a secure sum adds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray]


class OutOfRange(Exception):
    """A value could make the total wrap around. The text names the array and its range, but no value."""


@dataclass(frozen=True)
class FixedPoint:
    """Multiples of 2^-`fraction_bits`. A total of n clients is off by at most n / 2 of those steps."""

    bits: Literal[32, 64]
    fraction_bits: int = 0

    @property
    def step(self) -> float:
        return 2.0**-self.fraction_bits

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"<u{self.bits // 8}")

    def largest(self, clients: int) -> int:
        """The most steps, up or down, that each of so many `clients` may add."""
        return ((1 << (self.bits - 1)) - 1) // clients

    def encode(self, values: np.ndarray, clients: int) -> np.ndarray:
        """A new array of `dtype`. Integers are taken exactly, and floats go to the nearest step."""
        is_float = values.dtype.kind == "f"
        shift = self.fraction_bits
        with np.errstate(over="ignore"):
            steps = np.rint(values * 2.0**shift) if is_float else values
        largest = self.largest(clients) >> (0 if is_float else shift)
        # Python compares its floats and integers exactly, and NaN fails.
        if steps.size and not -largest <= steps.min().item() <= steps.max().item() <= largest:
            raise OutOfRange(f"±{self.largest(clients) * self.step:.6g}")
        signed = np.array(steps, f"<i{self.bits // 8}", order="C")
        if not is_float:
            signed <<= shift
        return signed.view(self.dtype)

    def decode(self, total: np.ndarray) -> np.ndarray:
        """int64 if the step is 1, and otherwise float64."""
        signed = total.view(f"<i{self.bits // 8}")
        return np.asarray(signed * self.step) if self.fraction_bits else signed.astype(np.int64)


COUNTS = FixedPoint(32)
INTEGERS = FixedPoint(64)
CHANGES = FixedPoint(32, 13)
REALS = FixedPoint(64, 24)

_BY_TYPE = {"int32": COUNTS, "int64": INTEGERS, "float32": CHANGES, "float64": REALS}


class Slot(NamedTuple):
    shape: tuple[int, ...]
    code: FixedPoint


Form = Mapping[str, Slot]
"""The arrays of one sum. Every client adds all of them."""


def form_of(arrays: Mapping[str, np.ndarray]) -> Form:
    """Each array's type says how it is summed."""
    return {name: Slot(array.shape, _BY_TYPE[array.dtype.name]) for name, array in arrays.items()}


def form_bytes(form: Form) -> int:
    return sum(math.prod(slot.shape) * slot.code.bits // 8 for slot in form.values())


def encode(arrays: Mapping[str, np.ndarray], form: Form, clients: int) -> Arrays:
    """One client's `arrays`, as its part of a sum over so many `clients`."""
    if {name: array.shape for name, array in arrays.items()} != {n: slot.shape for n, slot in form.items()}:
        raise ValueError("These arrays do not have the form of their sum.")
    encoded = {}
    for name, slot in form.items():
        try:
            encoded[name] = slot.code.encode(arrays[name], clients)
        except OutOfRange as limit:
            raise OutOfRange(f"{name} is outside {limit}, the range of each of {clients} clients") from None
    return encoded


def decode(total: Mapping[str, np.ndarray], form: Form) -> Arrays:
    return {name: slot.code.decode(total[name]) for name, slot in form.items()}
