"""A convolution and its two gradients, on images laid out as [side², blocks, channels, LANES].

Where Winograd's method does not apply, only the taps that fall inside the image are multiplied. On the
small maps at the end of a network, that skips up to half of the work.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from drod.nn.engine.simd import amx, depthwise, winograd
from drod.nn.engine.simd.products import NO_ENDING, SUM_ROWS, correlate, multiply
from drod.nn.engine.simd.vectors import LANES, empty
from drod.nn.layers import Unit

# The products of so many output pixels, or more if they have too few vectors, are summed in registers before
# they are added to a filter's gradient.
_PIXELS_PER_RUN = 4
_VECTORS_PER_RUN = 18
# With fewer tiles in a batch, transforming the filters costs more than it saves.
_FEWEST_TILES = 16


class Links(NamedTuple):
    links: np.ndarray
    runs: np.ndarray


class Taps(NamedTuple):
    """The triples of output pixel, tap and input pixel, in the order that each product needs."""

    by_output: Links
    by_input: Links
    reaches_all: bool
    """Whether every input pixel is used, which it is not under a strided 1×1 convolution."""


def takes_ending(unit: Unit, x: np.ndarray) -> bool:
    """Whether `convolve` can add a bias and clamp its outputs, which saves a pass over them."""
    return unit.depthwise or (x.dtype == np.float32 and not _is_tiled(unit, x))


def convolve(
    out: np.ndarray, unit: Unit, x: np.ndarray, weight: np.ndarray, side: int, ending: np.ndarray = NO_ENDING
) -> None:
    """`weight` is [out channels, in channels, k, k], with any strides."""
    if unit.depthwise:
        depthwise.convolve(out, weight, x, unit.stride, is_backward=False, ending=ending)
    elif x.dtype == np.uint16:
        left = amx.left_tiles(_with_whole_rows(_by_tap(weight)))
        amx.multiply(out, left, x, *_taps(unit.kernel, unit.stride, side).by_output)
    elif _is_tiled(unit, x):
        winograd.convolve(out, _with_whole_rows(_by_tap(weight)), x, side, False)
    else:
        multiply(out, _by_tap(weight), x, *_taps(unit.kernel, unit.stride, side).by_output, ending)


def input_gradient(out: np.ndarray, unit: Unit, gradient: np.ndarray, weight: np.ndarray, side: int) -> None:
    if unit.depthwise:
        depthwise.convolve(out, weight, gradient, unit.stride, is_backward=True, ending=NO_ENDING)
        return
    if _is_tiled(unit, gradient):
        winograd.convolve(out, _with_whole_rows(_by_tap(weight))[::-1], gradient, side, True)
        return
    taps = _taps(unit.kernel, unit.stride, side)
    if not taps.reaches_all:
        out.fill(0)
    if gradient.dtype == np.uint16:
        left = amx.transposed_left_tiles(_with_whole_rows(_by_tap(weight)))
        amx.multiply(out, left, gradient, *taps.by_input)
    else:
        multiply(out, _by_tap(weight).transpose(0, 2, 1), gradient, *taps.by_input, NO_ENDING)


def weight_gradient(
    unit: Unit, gradient: np.ndarray, x: np.ndarray, weight: np.ndarray, side: int
) -> np.ndarray:
    """[out channels, in channels, k, k], with the taps outermost in memory."""
    rows, columns, kernel, _ = weight.shape
    if unit.depthwise:
        return depthwise.weight_gradient(gradient, x, rows, unit.stride)
    is_bf16 = x.dtype == np.uint16
    out = empty((kernel * kernel, _round_up(rows, LANES if is_bf16 else SUM_ROWS), _round_up(columns, LANES)))
    if is_bf16:
        amx.correlate(out, gradient, x, *_links_by_tap(kernel, unit.stride, side, amx.BAND))
    elif _is_tiled(unit, gradient):
        winograd.filter_gradient(out, gradient, x, side)
    else:
        out.fill(0)
        pixels = max(_PIXELS_PER_RUN, _VECTORS_PER_RUN // x.shape[1])
        if kernel == unit.stride == 1:  # pixels are then like images, and a run of them needs one link
            count = next(count for count in range(-(-len(x) // pixels), len(x) + 1) if len(x) % count == 0)
            gradient, x = (array.reshape(count, -1, *array.shape[2:]) for array in (gradient, x))
            correlate(out, gradient, x, *_links_in_pairs(count))
        else:
            correlate(out, gradient, x, *_links_by_tap(kernel, unit.stride, side, pixels))
    return out.reshape(kernel, kernel, *out.shape[1:])[:, :, :rows, :columns].transpose(2, 3, 0, 1)


def _is_tiled(unit: Unit, images: np.ndarray) -> bool:
    tiles = (unit.side // winograd.TILE) ** 2 * images.shape[1] * LANES
    is_plain = (unit.kernel, unit.stride) == (3, 1)
    return is_plain and images.dtype == np.float32 and tiles >= _FEWEST_TILES


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _by_tap(weight: np.ndarray) -> np.ndarray:
    return weight.transpose(2, 3, 0, 1).reshape(-1, *weight.shape[:2])


def _with_whole_rows(filters: np.ndarray) -> np.ndarray:
    return filters if filters.strides[2] == filters.itemsize else np.ascontiguousarray(filters)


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
        by_input=_in_runs(source, (source, tap, output)),
        reaches_all=len(np.unique(source)) == side * side,
    )


@lru_cache(maxsize=128)
def _links_by_tap(kernel: int, stride: int, side: int, pixels: int) -> Links:
    """In runs of one tap and so many output `pixels`."""
    output, tap, source = _taps(kernel, stride, side).by_output.links.T
    return _in_runs(output // pixels * kernel * kernel + tap, (tap, output, source))


@lru_cache(maxsize=64)
def _links_in_pairs(count: int) -> Links:
    """A run for each of so many pixels, with the same pixel of the other array."""
    pixels = np.arange(count, dtype=np.int64)
    return _in_runs(pixels, (0 * pixels, pixels, pixels))


def _in_runs(keys: np.ndarray, columns: tuple[np.ndarray, ...]) -> Links:
    order = np.argsort(keys, kind="stable")
    starts = np.unique(keys[order], return_index=True)[1]
    return Links(np.stack(columns, axis=1)[order], np.append(starts, len(keys)).astype(np.int64))
