"""A 3×3 convolution of stride 1 in 4×4 tiles, which takes a quarter of the multiplications.

Images are [side², blocks, channels, LANES], and filters [9, out channels, in channels], padded.
"""

from enum import Enum, auto

import numba
import numpy as np

from drod.engine.lanes import transforms
from drod.engine.lanes.products import correlate, multiply
from drod.engine.lanes.transforms import RUN
from drod.engine.lanes.vectors import FLOAT_BYTES, LANES, address, compiled, empty

TILE = 4
_POINTS = 36
# Tiles are taken together until they come to this many blocks, so that each weight read does more work.
_BLOCKS_AT_ONCE = 16
_TABLE = numba.int64[::1]


class _Map(Enum):  # Numba would compile a function anew for each plain integer that it is called with
    INPUT = auto()
    OUTPUT = auto()
    OUTPUT_GRADIENT = auto()
    FILTER = auto()
    FILTER_GRADIENT = auto()


@compiled()
def convolve(out: np.ndarray, filters: np.ndarray, x: np.ndarray, side: int, transposed: bool) -> None:
    """With `transposed`, the filters lead from their out channels to their in channels."""
    transformed = np.empty((_POINTS, filters.shape[1], filters.shape[2]), np.float32)
    _transform_filters(_Map.FILTER, transformed, filters)
    weights = transformed.transpose(0, 2, 1) if transposed else transformed
    tiles, together, links, runs = _plan(side, x.shape[1])
    inputs, products = _tile_scratch(x, together), _tile_scratch(out, together)
    zeros, discarded = np.zeros_like(x[0]), np.empty_like(out[0])
    for first in range(0, tiles, together):
        count = min(together, tiles - first)
        blocks = count * x.shape[1]
        _transform_tiles(_Map.INPUT, inputs, x, zeros, side, first, count)
        multiply(products[:, :blocks, : out.shape[2]], weights, inputs[:, :blocks, : x.shape[2]], links, runs)
        _transform_tiles(_Map.OUTPUT, products, out, discarded, side, first, count)


@compiled()
def filter_gradient(out: np.ndarray, gradient: np.ndarray, x: np.ndarray, side: int) -> None:
    """`out` gets the gradient of the filters, from that of the convolution's output."""
    sums = np.zeros((_POINTS, out.shape[1], out.shape[2]), np.float32)
    tiles, together, links, runs = _plan(side, x.shape[1])
    inputs, gradients = _tile_scratch(x, together), _tile_scratch(gradient, together)
    zeros = np.zeros_like(x[0] if x.shape[2] > gradient.shape[2] else gradient[0])
    for first in range(0, tiles, together):
        count = min(together, tiles - first)
        blocks = count * x.shape[1]
        _transform_tiles(_Map.INPUT, inputs, x, zeros, side, first, count)
        _transform_tiles(_Map.OUTPUT_GRADIENT, gradients, gradient, zeros, side, first, count)
        correlate(
            sums, gradients[:, :blocks, : gradient.shape[2]], inputs[:, :blocks, : x.shape[2]], links, runs
        )
    _transform_filters(_Map.FILTER_GRADIENT, out, sums)


@compiled()
def _plan(side: int, blocks: int) -> tuple[int, int, np.ndarray, np.ndarray]:
    """How many tiles there are, how many go together, and links that keep the 36 products apart."""
    tiles = (-(-side // TILE)) ** 2
    links, runs = np.empty((_POINTS, 3), np.int64), np.empty(_POINTS + 1, np.int64)
    for point in range(_POINTS):
        links[point, 0] = links[point, 1] = links[point, 2] = runs[point] = point
    runs[_POINTS] = _POINTS
    return tiles, min(tiles, max(1, _BLOCKS_AT_ONCE // blocks)), links, runs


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


@compiled()
def _transform_filters(kind: _Map, out: np.ndarray, filters: np.ndarray) -> None:
    targets, sources = np.empty(len(out), np.int64), np.empty(len(filters), np.int64)
    for index in range(len(out)):
        targets[index] = address(out) + index * out.strides[0]
    for index in range(len(filters)):
        sources[index] = address(filters) + index * filters.strides[0]
    _transform(kind, targets, 0, sources, 0, out.shape[1] * out.shape[2] // LANES)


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
