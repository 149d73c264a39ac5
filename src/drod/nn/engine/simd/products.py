"""The two matrix products that every convolution and its gradients come down to.

Activations are [pixels, blocks, channels, LANES], where a block is LANES images. `links` has rows of
(target, first source, second source), and `runs` marks where each run of rows with one target starts.
"""

import numba
import numpy as np

from drod.nn.engine.simd.vectors import FLOAT_BYTES, LANES, Emitter, Value, address, compiled, emitted

_VECTOR_BYTES = LANES * FLOAT_BYTES
_LINK_BYTES = 3 * 8
_IMAGES, _FILTERS = numba.float32[:, :, :, :], numba.float32[:, :, :]
_LINKS, _RUNS = numba.int64[:, ::1], numba.int64[::1]
_ENDING = numba.float32[::1]

NO_ENDING = np.empty(0, np.float32)
"""An ending has the least and the most that an output may be, and then each output channel's bias."""

# Twelve sums and their operands fill the 16 registers of AVX2. AVX-512 has 32.
_BLOCKS, _LONE_ROWS = 2, 8
SUM_ROWS, SUM_COLUMNS = 6 if LANES == 16 else 3, 4
_COLUMNS_IN_CACHE = 32


def _multiply_tiles(rows: int, blocks: int = _BLOCKS) -> Value:
    """Code for a column of tiles, each of `rows` output channels by `blocks`."""

    def write(code: Emitter, *arguments: Value) -> None:
        tiles, out, next_out, links, count, weights, tap, row, column, *others = arguments
        x, pixel, next_x, depth, has_ending, limits, biases = others
        with code.loop(tiles) as tile:
            sums = [[code.accumulator() for _ in range(blocks)] for _ in range(rows)]
            first_row = code.at(weights, tile, code.at(0, rows, row))
            with code.loop(count) as link_index:
                link = code.at(links, link_index, _LINK_BYTES)
                filters = code.at(first_row, code.integer(link, 1), tap)
                source = code.at(x, code.integer(link, 2), pixel)
                with code.loop(depth) as channel:
                    first_input = code.at(source, channel, _VECTOR_BYTES)
                    inputs = [code.load(code.at(first_input, block, next_x)) for block in range(blocks)]
                    for index, row_sums in enumerate(sums):
                        weight = code.broadcast(code.at(code.at(filters, index, row), channel, column))
                        for total, vector in zip(row_sums, inputs, strict=True):
                            code.accumulate(total, weight, vector)
            with code.when(has_ending, 1):
                for index, row_sums in enumerate(sums):
                    for total in row_sums:
                        code.finish(total, limits, code.at(biases, code.at(index, tile, rows), FLOAT_BYTES))
            for index, row_sums in enumerate(sums):
                target = code.at(code.at(out, tile, rows * _VECTOR_BYTES), index, _VECTOR_BYTES)
                for block, total in enumerate(row_sums):
                    code.store(code.at(target, block, next_out), code.read(total))

    return emitted(write)


_six_rows, _four_rows, _one_row = (_multiply_tiles(rows) for rows in (6, 4, 1))
_lone_block = _multiply_tiles(_LONE_ROWS, blocks=1)


@compiled(numba.void(_IMAGES, _FILTERS, _IMAGES, _LINKS, _RUNS, _ENDING))
def multiply(
    out: np.ndarray,
    weights: np.ndarray,
    x: np.ndarray,
    links: np.ndarray,
    runs: np.ndarray,
    ending: np.ndarray,
) -> None:
    """out[target] = Σ weights[first] @ x[second], with `weights` [taps, out channels, in channels]."""
    _, blocks, rows, _ = out.shape
    for run in range(len(runs) - 1):
        first, count = runs[run], runs[run + 1] - runs[run]
        for block in range(0, blocks, _BLOCKS):
            paired = block + 1 < blocks  # with few rows, a lone last block is simply worked twice
            target = address(out) + links[first, 0] * out.strides[0] + block * out.strides[1]
            row = 0
            while row < rows:
                left = rows - row
                if not paired and rows >= _LONE_ROWS:
                    height, tiles = _LONE_ROWS, max(1, left // _LONE_ROWS)
                else:
                    height = 1 if rows < 4 else 4 if left <= 4 or 6 < left <= 8 or rows < 6 else 6
                    tiles = rows if height == 1 else max(1, (left - 3) // 6) if height == 6 else 1
                row = min(row, rows - height)  # the last tile may overlap, and store the same values again
                arguments = (
                    tiles,
                    target + row * _VECTOR_BYTES,
                    out.strides[1] * paired,
                    address(links) + first * _LINK_BYTES,
                    count,
                    address(weights) + row * weights.strides[1],
                    weights.strides[0],
                    weights.strides[1],
                    weights.strides[2],
                    address(x) + block * x.strides[1],
                    x.strides[0],
                    x.strides[1] * paired,
                    x.shape[2],
                    min(1, len(ending)),
                    address(ending),
                    address(ending) + (2 + row) * FLOAT_BYTES,
                )
                if height == _LONE_ROWS:
                    _lone_block(arguments)
                elif height == 6:
                    _six_rows(arguments)
                elif height == 4:
                    _four_rows(arguments)
                else:
                    _one_row(arguments)
                row += tiles * height


def _correlate_tiles(overhangs: bool) -> Value:
    """Code for a row of tiles. One that overhangs an edge repeats the last channel into the padding."""

    def write(code: Emitter, *arguments: Value) -> None:
        tiles, out, out_row, links, count, blocks, a, a_pixel, a_block, last_row, *of_b = arguments
        b, b_pixel, b_block, last_column = of_b
        with code.loop(tiles) as tile:
            rows: list[Value] = list(range(SUM_ROWS))
            columns = [code.at(index, tile, SUM_COLUMNS) for index in range(SUM_COLUMNS)]
            if overhangs:
                rows = [code.smaller(row, last_row) for row in rows]
                columns = [code.smaller(column, last_column) for column in columns]
            sums = [[code.accumulator() for _ in rows] for _ in columns]
            with code.loop(count) as link_index:
                link = code.at(links, link_index, _LINK_BYTES)
                lefts = code.at(a, code.integer(link, 1), a_pixel)
                rights = code.at(b, code.integer(link, 2), b_pixel)
                with code.loop(blocks) as block:
                    left = [
                        code.load(code.at(code.at(lefts, block, a_block), row, _VECTOR_BYTES)) for row in rows
                    ]
                    for column, column_sums in zip(columns, sums, strict=True):
                        right = code.load(code.at(code.at(rights, block, b_block), column, _VECTOR_BYTES))
                        for total, vector in zip(column_sums, left, strict=True):
                            code.accumulate(total, vector, right)
            for row in range(SUM_ROWS):
                target = code.at(code.at(out, row, out_row), tile, SUM_COLUMNS * FLOAT_BYTES)
                totals = code.totals([code.read(column_sums[row]) for column_sums in sums])
                code.store(target, code.add(code.load(target, SUM_COLUMNS), totals))

    return emitted(write)


_inner_tiles, _edge_tiles = _correlate_tiles(overhangs=False), _correlate_tiles(overhangs=True)


@compiled(numba.void(_FILTERS, _IMAGES, _IMAGES, _LINKS, _RUNS))
def correlate(out: np.ndarray, a: np.ndarray, b: np.ndarray, links: np.ndarray, runs: np.ndarray) -> None:
    """out[target] += Σ a[first] @ b[second]ᵀ over images. `out` is padded to SUM_ROWS and SUM_COLUMNS."""
    _, blocks, rows, _ = a.shape
    columns = b.shape[2]
    for run in range(len(runs) - 1):
        first, count = runs[run], runs[run + 1] - runs[run]
        target = address(out) + links[first, 0] * out.strides[0]
        column = 0
        while column < columns:
            whole = min(columns - column, _COLUMNS_IN_CACHE) // SUM_COLUMNS
            for row in range(0, rows, SUM_ROWS):
                arguments = (
                    max(1, whole),
                    target + row * out.strides[1] + column * FLOAT_BYTES,
                    out.strides[1],
                    address(links) + first * _LINK_BYTES,
                    count,
                    blocks,
                    address(a) + row * _VECTOR_BYTES,
                    a.strides[0],
                    a.strides[1],
                    rows - row - 1,
                    address(b) + column * _VECTOR_BYTES,
                    b.strides[0],
                    b.strides[1],
                    columns - column - 1,
                )
                if whole and row + SUM_ROWS <= rows:
                    _inner_tiles(arguments)
                else:
                    _edge_tiles(arguments)
            column += max(1, whole) * SUM_COLUMNS
