"""Reads the pickles of CIFAR's Python version as inert data.

The standard unpickler calls what a file names, and even a restricted one can be made to exhaust memory
or crash. Here `pickletools` only splits the file into operations, and calls are noted but never made.
"""

import pickletools
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_OPERATIONS = 1_000_000

# What Python and NumPy write for bytes and arrays, across their versions.
_EXPECTED_CALLS = {
    "_codecs.encode",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray._reconstruct" for core in ("core", "_core")),
    *(f"numpy.{core}.numeric._frombuffer" for core in ("core", "_core")),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTES", "BYTEARRAY")


@dataclass(eq=False)
class _Call:
    values: Any
    """The arguments, or the state that the pickle then gives to the result."""


def read_dictionary(content: bytes) -> dict[str, Any]:
    """The pickled dictionary, with lists for its tuples. Raises ValueError for anything else."""
    machine = _Machine()
    try:
        for operation, argument, _ in islice(pickletools.genops(content), MAX_OPERATIONS):
            if operation.name == "STOP":
                return dict(machine.stack.pop().items())
            machine.apply(operation.name, argument)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("it is not a pickled dictionary") from error
    raise ValueError(f"it has over {MAX_OPERATIONS:,} operations")


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def apply(self, operation: str, argument: Any) -> None:
        stack = self.stack
        match operation:
            case "PROTO" | "FRAME":
                pass
            case "MARK":
                self._marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "EMPTY_DICT" | "EMPTY_LIST" | "EMPTY_TUPLE":
                stack.append({} if operation == "EMPTY_DICT" else [])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(self._take(None if operation == "TUPLE" else int(operation[-1])))
            case "APPEND" | "APPENDS":
                items = self._take(1 if operation == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if operation == "SETITEM" else None)
                stack[-1].update(zip(map(as_text, items[::2]), items[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                name = ".".join(argument.split() if argument else self._take(2))
                if name not in _EXPECTED_CALLS:
                    raise ValueError(f"it asks to run {name[:80]}")
                stack.append(name)
            case "REDUCE":
                stack.append(_Call(self._take(2)[1]))
            case "BUILD":
                call, call.values = self._take(2)
                stack.append(call)
            case _ if operation in _CONSTANTS or any(kind in operation for kind in _LITERALS):
                stack.append(_CONSTANTS.get(operation, argument))
            case _:
                raise ValueError(f"it uses the pickle operation {operation}")

    def _take(self, count: int | None) -> list[Any]:
        """Pop `count` items, or with None all since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        items = self.stack[start:]
        del self.stack[start:]
        return items


def byte_array(value: Any) -> NDArray[np.uint8]:
    """The two-dimensional array of bytes that a pickle described."""
    match value:
        case _Call([_, [int(rows), int(columns)], _, bool(by_column), content]):
            pass
        case _Call([content, _, [int(rows), int(columns)], str(order)]):
            by_column = order == "F"
        case _:
            raise ValueError("its data is not an array")
    content = _as_bytes(content)
    if len(content) != rows * columns:
        raise ValueError("its data is not an array of bytes")
    return np.frombuffer(content, np.uint8).reshape((rows, columns), order="F" if by_column else "C")


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else _as_bytes(value).decode()


def _as_bytes(value: Any) -> bytes | bytearray:
    match value:
        case bytes() | bytearray():
            return value
        case str(text) | _Call([str(text), "latin1"]):  # as Python 2 writes bytes, and Python 3 for it
            return text.encode("latin-1")
    raise ValueError("it has something else where text or bytes belong")
