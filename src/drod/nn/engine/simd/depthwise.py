"""A depthwise 3×3 convolution and its gradients, in tiles of 2×2 pixels.

Reading the inputs is the cost, and a tile's pixels share most of theirs. Activations are laid out as in
`products.py`, or are bf16 with paired channels, as in `amx.py`.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from drod.nn.engine.simd.vectors import (
    CACHE_LINE,
    FLOAT_BYTES,
    LANES,
    Emitter,
    Value,
    address,
    compiled,
    emitted,
    empty,
    keep,
)

_VECTOR_BYTES = LANES * FLOAT_BYTES
_KERNEL, _TILE = 3, 2
_TAPS, _TARGETS = _KERNEL**2, _TILE**2
_LINE = CACHE_LINE // _VECTOR_BYTES
"""The vectors in a cache line."""


class _Pattern(NamedTuple):
    """Which source pixels a tile's targets read. Backwards, the targets are the convolution's inputs."""

    stride: int
    is_backward: bool
    group: int
    """The channels in a vector: 2 in bf16."""

    def along_an_axis(self) -> list[tuple[int, int, int]]:
        """The target, the tap and the source of each product, for the first tile."""
        pairs = product(range(_TILE), range(_KERNEL))
        if not self.is_backward:
            return [(target, tap, self.stride * target + tap - 1) for target, tap in pairs]
        divided = ((target, tap, *divmod(target + 1 - tap, self.stride)) for target, tap in pairs)
        return [(target, tap, source) for target, tap, source, rest in divided if not rest]

    def window(self) -> list[int]:
        """The sources along an axis."""
        return sorted({source for _, _, source in self.along_an_axis()})

    def readers(self) -> list[list[tuple[int, int]]]:
        """For each source pixel of a tile, row by row, the targets and taps that read it."""
        by_source = [
            [(target, tap) for target, tap, source in self.along_an_axis() if source == wanted]
            for wanted in self.window()
        ]
        return [
            [(_TILE * row + column, _KERNEL * i + j) for (row, i), (column, j) in product(rows, columns)]
            for rows, columns in product(by_source, repeat=2)
        ]


_PATTERNS = [
    _Pattern(stride, is_backward, group)
    for is_backward in (False, True)
    for stride in (1, 2)
    for group in (1, 2)
]


def convolve(
    out: np.ndarray, weight: np.ndarray, x: np.ndarray, stride: int, is_backward: bool, ending: np.ndarray
) -> None:
    """`weight` is [channels, 1, 3, 3]. Backwards, `x` is the output's gradient, and `out` the input's."""
    pattern = _Pattern(stride, is_backward, x.shape[3] // LANES)
    filters = np.zeros((_lines(x) * _LINE * pattern.group, _KERNEL, _KERNEL), np.float32)
    filters[: len(weight)] = weight[:, 0]
    if len(ending):
        ending = np.append(ending, np.zeros(len(filters) - len(weight), np.float32))
    _filter(out, filters, x, _PATTERNS.index(pattern), _tiles(pattern, len(out), len(x)), ending)


def weight_gradient(gradient: np.ndarray, x: np.ndarray, channels: int, stride: int) -> np.ndarray:
    """[channels, 1, 3, 3], with the taps outermost in memory."""
    pattern = _Pattern(stride, False, x.shape[3] // LANES)
    (out := empty((_lines(x) * _LINE * pattern.group, _TAPS, LANES))).fill(0)
    _correlate(out, gradient, x, _PATTERNS.index(pattern), _tiles(pattern, len(gradient), len(x)))
    sums: np.ndarray = np.einsum("ctl->tc", out[:channels], order="C")
    return sums.reshape(_KERNEL, _KERNEL, channels, 1).transpose(2, 3, 0, 1)


@lru_cache(maxsize=128)
def _tiles(pattern: _Pattern, targets: int, sources: int) -> np.ndarray:
    """For square maps of so many pixels: each tile's targets and then its sources, or −1 outside the map."""
    count = -(-math.isqrt(targets) // _TILE)
    step = _TILE // pattern.stride if pattern.is_backward else _TILE * pattern.stride

    def pixels(offsets: list[int], step: int, side: int) -> np.ndarray:
        places = step * np.arange(count, dtype=np.int64)[:, None] + offsets
        rows, columns = places[:, None, :, None], places[None, :, None, :]
        inside = (np.minimum(rows, columns) >= 0) & (np.maximum(rows, columns) < side)
        return np.where(inside, rows * side + columns, -1).reshape(count * count, -1)

    return np.hstack(
        [
            pixels(list(range(_TILE)), _TILE, math.isqrt(targets)),
            pixels(pattern.window(), step, math.isqrt(sources)),
        ]
    )


@contextmanager
def _each_line(
    code: Emitter, blocks: Value, lines: Value, vectors: Value
) -> Iterator[tuple[Value, list[Value]]]:
    """A loop over a pixel's cache lines. Yields a line's number in its block, and the offsets of its vectors.

    A tile's pixels often share one set of the cache, so a line is gone by the time that it is wanted again.
    A line that overhangs the block repeats the last vector.
    """
    with code.loop(blocks) as block, code.loop(lines) as line:
        own = (code.smaller(code.at(index, line, _LINE), code.at(vectors, -1, 1)) for index in range(_LINE))
        yield line, [code.at(0, code.at(vector, block, vectors), _VECTOR_BYTES) for vector in own]


def _load(code: Emitter, tile: Value, pixel: int, offsets: list[Value], group: int) -> list[Value]:
    """Each channel in one line of one of a tile's pixels."""
    vectors = [code.load(code.at(code.integer(tile, pixel), offset, 1)) for offset in offsets]
    return [channel for vector in vectors for channel in code.split(vector)] if group == 2 else vectors


@emitted
def _filter_tile(code: Emitter, *arguments: Value) -> None:
    chosen, tile, blocks, lines, vectors, filters, has_ending, ending = arguments
    for number, pattern in enumerate(_PATTERNS):
        group, channels = pattern.group, pattern.group * _LINE
        with code.when(chosen, number), _each_line(code, blocks, lines, vectors) as (line, offsets):
            weights = code.at(filters, line, channels * _TAPS * FLOAT_BYTES)
            sums = [[code.accumulator() for _ in range(channels)] for _ in range(_TARGETS)]
            for source, readers in enumerate(pattern.readers(), start=_TARGETS):
                for channel, value in enumerate(_load(code, tile, source, offsets, group)):
                    for target, tap in readers:
                        weight = code.broadcast(code.at(weights, channel * _TAPS + tap, FLOAT_BYTES))
                        code.accumulate(sums[target][channel], weight, value)
                code.assembly("")  # or LLVM would keep every weight in a register, and spill
            with code.when(has_ending, 1):
                for totals, channel in product(sums, range(channels)):
                    bias = code.at(ending, code.at(2 + channel, line, channels), FLOAT_BYTES)
                    code.finish(totals[channel], ending, bias)
            for target, totals in enumerate(sums):
                found = [code.read(total) for total in totals]
                stored = list(map(code.paired, found[::2], found[1::2])) if group == 2 else found
                # Backwards, so that a repeated vector ends with the sums of its own filter.
                for offset, vector in zip(offsets[::-1], stored[::-1], strict=True):
                    code.store(code.at(code.integer(tile, target), offset, 1), vector)


@emitted
def _correlate_tile(code: Emitter, *arguments: Value) -> None:
    chosen, tile, blocks, lines, vectors, out = arguments
    for number, pattern in enumerate(_PATTERNS):
        if pattern.is_backward:
            continue
        group, channels = pattern.group, pattern.group * _LINE
        with code.when(chosen, number), _each_line(code, blocks, lines, vectors) as (line, offsets):
            totals = code.at(out, line, channels * _TAPS * _VECTOR_BYTES)
            gradients = [_load(code, tile, target, offsets, group) for target in range(_TARGETS)]
            for row in range(_KERNEL):  # the registers hold the sums of one row of taps
                places = {
                    (channel, tap): code.at(totals, channel * _TAPS + tap, _VECTOR_BYTES)
                    for channel, tap in product(range(channels), range(_KERNEL * row, _KERNEL * (row + 1)))
                }
                sums = {key: code.load(place) for key, place in places.items()}
                for source, readers in enumerate(pattern.readers(), start=_TARGETS):
                    own = [(target, tap) for target, tap in readers if tap // _KERNEL == row]
                    for channel, value in enumerate(_load(code, tile, source, offsets, group) if own else ()):
                        for target, tap in own:
                            term = code.multiply(gradients[target][channel], value)
                            sums[channel, tap] = code.add(sums[channel, tap], term)
                for key, place in places.items():
                    code.store(place, sums[key])


@compiled()
def _addresses(
    tiles: np.ndarray, targets: np.ndarray, sources: np.ndarray, outside: np.ndarray
) -> np.ndarray:
    """Of the pixels in `tiles`. `outside` has two pixels, which stand in for a target and for a source."""
    found = np.empty_like(tiles)
    for tile in range(len(tiles)):
        for place in range(tiles.shape[1]):
            array = targets if place < _TARGETS else sources
            stand_in = address(outside) + (place >= _TARGETS) * outside.strides[0]
            pixel = tiles[tile, place]
            found[tile, place] = address(array) + pixel * array.strides[0] if pixel >= 0 else stand_in
    return found


@compiled(nogil=False)
def _lines(x: np.ndarray) -> int:
    """The cache lines in one block of one pixel."""
    return int(-(-x.shape[2] // _LINE))


@compiled()
def _zeros_outside(x: np.ndarray) -> np.ndarray:
    outside = empty((2, x.shape[1], x.shape[2], LANES))
    outside.fill(0)
    return outside


@compiled()
def _filter(
    out: np.ndarray, filters: np.ndarray, x: np.ndarray, pattern: int, tiles: np.ndarray, ending: np.ndarray
) -> None:
    outside = _zeros_outside(x)
    places = _addresses(tiles, out, x, outside)
    for tile in range(len(places)):
        sizes = x.shape[1], _lines(x), x.shape[2]
        _filter_tile(
            (pattern, address(places[tile]), *sizes, address(filters), min(1, len(ending)), address(ending))
        )
    keep((outside, places))


@compiled()
def _correlate(out: np.ndarray, gradient: np.ndarray, x: np.ndarray, pattern: int, tiles: np.ndarray) -> None:
    """out += Σ gradient · x for each channel, tap and lane."""
    outside = _zeros_outside(x)
    places = _addresses(tiles, gradient, x, outside)
    for tile in range(len(places)):
        _correlate_tile((pattern, address(places[tile]), x.shape[1], _lines(x), x.shape[2], address(out)))
    keep((outside, places))
