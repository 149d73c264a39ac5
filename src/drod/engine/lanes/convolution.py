"""A convolution and its two gradients, on images laid out as [side², blocks, channels, LANES].

Where Winograd's method does not apply, only the taps that fall inside the image are multiplied. On the
small maps at the end of a network, that skips up to half of the work.
"""

from functools import lru_cache
from typing import NamedTuple

import numba
import numpy as np

from drod.backbones import Unit
from drod.engine.lanes import winograd
from drod.engine.lanes.products import SUM_ROWS, correlate, multiply
from drod.engine.lanes.vectors import LANES, compiled

# Output pixels whose products are summed in registers before they are added to a filter's gradient.
_PIXELS_PER_RUN = 4


class Links(NamedTuple):
    links: np.ndarray
    runs: np.ndarray


class Taps(NamedTuple):
    """The triples of output pixel, tap and input pixel, in the order that each product needs."""

    by_output: Links
    by_input: Links
    by_tap: Links
    reaches_all: bool
    """Whether every input pixel is used, which it is not under a strided 1×1 convolution."""


def convolve(out: np.ndarray, unit: Unit, x: np.ndarray, weight: np.ndarray, side: int) -> None:
    """`weight` is [out channels, in channels, k, k], with any strides."""
    filters = _pack(weight, False)
    if _is_tiled(unit):
        winograd.convolve(out, filters, x, side)
    else:
        multiply(out, filters, x, *_taps(unit.kernel, unit.stride, side).by_output)


def input_gradient(out: np.ndarray, unit: Unit, gradient: np.ndarray, weight: np.ndarray, side: int) -> None:
    filters = _pack(weight, True)
    if _is_tiled(unit):
        winograd.convolve(out, filters, gradient, side)
        return
    taps = _taps(unit.kernel, unit.stride, side)
    if not taps.reaches_all:
        out.fill(0)
    multiply(out, filters, gradient, *taps.by_input)


def weight_gradient(unit: Unit, gradient: np.ndarray, x: np.ndarray, side: int) -> np.ndarray:
    """[out channels, in channels, k, k], with the taps outermost in memory."""
    rows, columns, kernel = gradient.shape[2], x.shape[2], unit.kernel
    out = np.zeros((kernel * kernel, _round_up(rows, SUM_ROWS), _round_up(columns, LANES)), np.float32)
    if _is_tiled(unit):
        winograd.filter_gradient(out, gradient, x, side)
    else:
        correlate(out, gradient, x, *_taps(kernel, unit.stride, side).by_tap)
    return out.reshape(kernel, kernel, *out.shape[1:])[:, :, :rows, :columns].transpose(2, 3, 0, 1)


def _is_tiled(unit: Unit) -> bool:
    return unit.kernel == 3 and unit.stride == 1 and unit.side >= winograd.TILE


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@compiled(numba.float32[:, :, ::1](numba.float32[:, :, :, :], numba.boolean))
def _pack(weight: np.ndarray, backwards: bool) -> np.ndarray:
    """[taps, rows, columns padded to whole vectors]. Backwards, channels swap sides and taps turn round."""
    rows, columns, kernel, _ = weight.shape
    taps = kernel * kernel
    height, width = (columns, rows) if backwards else (rows, columns)
    packed = np.zeros((taps, height, -(-width // LANES) * LANES), np.float32)
    for tap in range(taps):
        source = weight[:, :, tap // kernel, tap % kernel]
        target = packed[taps - 1 - tap] if backwards else packed[tap]
        if backwards:
            for start in range(0, rows, 16):  # a cache line of the target at a time
                for column in range(columns):
                    for row in range(start, min(start + 16, rows)):
                        target[column, row] = source[row, column]
        else:
            for row in range(rows):
                for column in range(columns):
                    target[row, column] = source[row, column]
    return packed


@lru_cache(maxsize=64)
def _taps(kernel: int, stride: int, side: int) -> Taps:
    out_side = -(-side // stride)
    row, column, tap_row, tap_column = np.indices((out_side, out_side, kernel, kernel), np.int64).reshape(
        4, -1
    )
    from_row, from_column = row * stride + tap_row - kernel // 2, column * stride + tap_column - kernel // 2
    inside = (np.minimum(from_row, from_column) >= 0) & (np.maximum(from_row, from_column) < side)
    output, tap = (row * out_side + column)[inside], (tap_row * kernel + tap_column)[inside]
    source = (from_row * side + from_column)[inside]
    return Taps(
        by_output=_in_runs(output, (output, tap, source)),
        by_input=_in_runs(source, (source, kernel * kernel - 1 - tap, output)),
        by_tap=_in_runs(output // _PIXELS_PER_RUN * kernel * kernel + tap, (tap, output, source)),
        reaches_all=len(np.unique(source)) == side * side,
    )


def _in_runs(keys: np.ndarray, columns: tuple[np.ndarray, ...]) -> Links:
    order = np.argsort(keys, kind="stable")
    starts = np.unique(keys[order], return_index=True)[1]
    return Links(np.stack(columns, axis=1)[order], np.append(starts, len(keys)).astype(np.int64))
