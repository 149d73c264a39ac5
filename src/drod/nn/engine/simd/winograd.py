"""A 3×3 convolution of stride 1 in 4×4 tiles, which takes a quarter of the multiplications.

Images are [side², blocks, channels, LANES], and filters [9, out channels, in channels].
"""

from enum import Enum, auto

import numba
import numpy as np

from drod.nn.engine.simd import transforms
from drod.nn.engine.simd.products import SUM_ROWS, correlate, multiply
from drod.nn.engine.simd.transforms import RUN
from drod.nn.engine.simd.vectors import FLOAT_BYTES, LANES, address, compiled, copy_floats, empty

TILE = 4
_POINTS = 36
# Both were the best of a search: output channels to a band, and tiles of single images to a group.
_BAND = 48
_FEWEST_TILES = 128
_TABLE, _FILTERS, _DENSE = numba.int64[::1], numba.float32[:, :, :], numba.float32[:, :, :, ::1]


class _Map(Enum):  # Numba would compile a function anew for each plain integer that it is called with
    INPUT = auto()
    OUTPUT = auto()
    OUTPUT_GRADIENT = auto()
    FILTER = auto()
    FILTER_GRADIENT = auto()


@compiled(numba.void(numba.typeof(_Map.INPUT), _TABLE, numba.int64, _TABLE, numba.int64, numba.int64))
def _transform(
    kind: _Map, targets: np.ndarray, target_offset: int, sources: np.ndarray, source_offset: int, vectors: int
) -> None:
    for start in range(0, vectors, RUN):
        skipped = start * LANES * FLOAT_BYTES
        run = (
            address(targets),
            target_offset + skipped,
            address(sources),
            source_offset + skipped,
            min(RUN, vectors - start),
        )
        if kind == _Map.INPUT:
            transforms.transform_input(run)
        elif kind == _Map.OUTPUT:
            transforms.transform_output(run)
        elif kind == _Map.OUTPUT_GRADIENT:
            transforms.transform_output_gradient(run)
        elif kind == _Map.FILTER:
            transforms.transform_filter(run)
        else:
            transforms.transform_filter_gradient(run)


@compiled()
def _plan(side: int, blocks: int, channels: int, outputs: int) -> tuple[int, int, int]:
    """How many tiles there are, how many go together, and how many output channels do.

    Transformed tiles and filters are both large, so the larger of the two is made piece by piece, in cache.
    """
    tiles = (-(-side // TILE)) ** 2
    if tiles * blocks * LANES <= outputs:
        return tiles, tiles, min(outputs, _BAND)
    return tiles, min(tiles, max(1, max(_FEWEST_TILES, outputs) // (blocks * LANES))), outputs


@compiled()
def _point_links() -> tuple[np.ndarray, np.ndarray]:
    """Links that keep the 36 products apart."""
    links, runs = np.empty((_POINTS, 3), np.int64), np.empty(_POINTS + 1, np.int64)
    for point in range(_POINTS):
        links[point, 0] = links[point, 1] = links[point, 2] = runs[point] = point
    runs[_POINTS] = _POINTS
    return links, runs


@compiled()
def _copy_filters(out: np.ndarray, filters: np.ndarray) -> None:
    for tap in range(len(filters)):
        for row in range(filters.shape[1]):
            copy_floats((address(out[tap, row]), address(filters[tap, row]), filters.shape[2]))


@compiled()
def _tile_scratch(images: np.ndarray, together: int) -> np.ndarray:
    _, blocks, channels, _ = images.shape
    spare = 2 if channels % 64 == 0 else 0  # at such strides, all blocks would fall in a few cache sets
    return empty((_POINTS, together * blocks, channels + spare, LANES))


@compiled()
def _transform_tiles(
    kind: _Map,
    scratch: np.ndarray,
    images: np.ndarray,
    outside: np.ndarray,
    side: int,
    first: int,
    count: int,
) -> None:
    """Between some tiles of `images` and `scratch`. `outside` stands in for pixels past the border."""
    _, blocks, channels, _ = images.shape
    span, margin = (TILE + 2, 1) if kind == _Map.INPUT else (TILE, 0)
    across = -(-side // TILE)
    pixels, points = np.empty(span * span, np.int64), np.empty(_POINTS, np.int64)
    stretches, vectors = (1, blocks * channels) if scratch.shape[2] == channels else (blocks, channels)
    for tile in range(first, first + count):
        for index in range(span * span):
            row = tile // across * TILE + index // span - margin
            column = tile % across * TILE + index % span - margin
            inside = 0 <= row < side and 0 <= column < side
            pixels[index] = (
                address(images) + (row * side + column) * images.strides[0] if inside else address(outside)
            )
        for point in range(_POINTS):
            points[point] = (
                address(scratch) + point * scratch.strides[0] + (tile - first) * blocks * scratch.strides[1]
            )
        for stretch in range(stretches):
            in_images, in_scratch = stretch * images.strides[1], stretch * scratch.strides[1]
            if kind == _Map.OUTPUT:
                _transform(kind, pixels, in_images, points, in_scratch, vectors)
            else:
                _transform(kind, points, in_scratch, pixels, in_images, vectors)


@compiled(numba.void(numba.typeof(_Map.INPUT), _FILTERS, _FILTERS, numba.int64))
def _transform_filters(kind: _Map, out: np.ndarray, filters: np.ndarray, rows: int) -> None:
    targets, sources = np.empty(len(out), np.int64), np.empty(len(filters), np.int64)
    for index in range(len(out)):
        targets[index] = address(out) + index * out.strides[0]
    for index in range(len(filters)):
        sources[index] = address(filters) + index * filters.strides[0]
    _transform(kind, targets, 0, sources, 0, rows * out.shape[2] // LANES)


@compiled(numba.void(_DENSE, _FILTERS, _DENSE, numba.int64, numba.boolean))
def convolve(out: np.ndarray, filters: np.ndarray, x: np.ndarray, side: int, transposed: bool) -> None:
    """Rows of `filters` are contiguous. If `transposed`, they lead from out channels to in channels."""
    blocks, channels, outputs = x.shape[1], x.shape[2], out.shape[2]
    tiles, together, band = _plan(side, blocks, channels, outputs)
    rows, columns = (channels, band) if transposed else (band, channels)
    # An odd number of whole vectors in a row, so that reading down a column uses every cache set.
    padded = empty((9, rows, -(-columns // LANES) * LANES | LANES))
    padded[:] = 0
    transformed = empty((_POINTS, rows, padded.shape[2]))
    weights = transformed.transpose(0, 2, 1) if transposed else transformed
    inputs, products = _tile_scratch(x, together), _tile_scratch(out, together)
    zeros, discarded = np.zeros_like(x[0]), np.empty_like(out[0])
    links, runs = _point_links()
    no_ending = np.empty(0, np.float32)
    for first in range(0, tiles, together):
        count = min(together, tiles - first)
        _transform_tiles(_Map.INPUT, inputs, x, zeros, side, first, count)
        for start in range(0, outputs, band):
            stop = min(start + band, outputs)
            if first == 0:
                _copy_filters(padded, filters[:, :, start:stop] if transposed else filters[:, start:stop])
                _transform_filters(_Map.FILTER, transformed, padded, rows)
            used = slice(count * blocks)
            multiply(
                products[:, used, start:stop], weights, inputs[:, used, :channels], links, runs, no_ending
            )
        _transform_tiles(_Map.OUTPUT, products, out, discarded, side, first, count)


@compiled()
def filter_gradient(out: np.ndarray, gradient: np.ndarray, x: np.ndarray, side: int) -> None:
    """`out`, padded as `correlate` needs, gets the filters' gradient from that of their output."""
    blocks, channels, outputs = x.shape[1], x.shape[2], gradient.shape[2]
    tiles, together, band = _plan(side, blocks, channels, outputs)
    sums = empty((_POINTS, -(-band // SUM_ROWS) * SUM_ROWS, out.shape[2]))
    inputs, gradients = _tile_scratch(x, together), _tile_scratch(gradient, together)
    zeros = np.zeros_like(x[0] if channels > outputs else gradient[0])
    links, runs = _point_links()
    for first in range(0, tiles, together):
        count = min(together, tiles - first)
        _transform_tiles(_Map.INPUT, inputs, x, zeros, side, first, count)
        _transform_tiles(_Map.OUTPUT_GRADIENT, gradients, gradient, zeros, side, first, count)
        for start in range(0, outputs, band):
            stop, used = min(start + band, outputs), slice(count * blocks)
            if first == 0:
                sums[:] = 0
            correlate(sums, gradients[:, used, start:stop], inputs[:, used, :channels], links, runs)
            if first + count == tiles:
                _transform_filters(_Map.FILTER_GRADIENT, out[:, start:], sums, stop - start)
