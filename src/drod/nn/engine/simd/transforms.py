"""The transforms of Winograd's F(4×4, 3×3), from Lavin and Gray (2016): each maps a tile X to M·X·Mᵀ.

A tile's entries are long runs of floats. They are given as tables of addresses, row by row, so that a
border costs nothing: it is the address of a run of zeros.
"""

from functools import reduce

import numpy as np

from drod.nn.engine.simd.vectors import FLOAT_BYTES, LANES, Emitter, Value, emitted

_INPUT = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_FILTER = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_OUTPUT = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])

RUN = 16
"""Vectors taken through both passes at a time, so that what lies between stays in the first cache."""

_VECTOR_BYTES = LANES * FLOAT_BYTES


def _transform(matrix: np.ndarray) -> Value:
    outputs, inputs = matrix.shape

    def apply(code: Emitter, targets: list[Value], sources: list[Value], vectors: Value) -> None:
        with code.loop(vectors) as index:
            loaded = [code.load(code.at(source, index, _VECTOR_BYTES)) for source in sources]
            for target, row in zip(targets, matrix.tolist(), strict=True):
                terms = [
                    code.scale(vector, factor) for factor, vector in zip(row, loaded, strict=True) if factor
                ]
                code.store(code.at(target, index, _VECTOR_BYTES), reduce(code.add, reversed(terms)))

    def write(code: Emitter, *arguments: Value) -> None:
        targets, target_offset, sources, source_offset, vectors = arguments
        between = code.scratch(outputs * inputs * RUN)

        def entries(table: Value, offset: Value, indices: list[Value]) -> list[Value]:
            return [code.at(offset, code.integer(table, index), 1) for index in indices]

        def halfway(indices: list[Value]) -> list[Value]:
            return [code.at(between, index, RUN * _VECTOR_BYTES) for index in indices]

        with code.loop(inputs) as column:
            down = [code.at(column, row, inputs) for row in range(max(inputs, outputs))]
            apply(code, halfway(down[:outputs]), entries(sources, source_offset, down[:inputs]), vectors)
        with code.loop(outputs) as row:
            across = [code.at(column, row, outputs) for column in range(outputs)]
            found = halfway([code.at(column, row, inputs) for column in range(inputs)])
            apply(code, entries(targets, target_offset, across), found, vectors)

    return emitted(write)


transform_input, transform_filter, transform_output = map(_transform, (_INPUT, _FILTER, _OUTPUT))
# The gradient of a linear map is its transpose.
transform_output_gradient, transform_filter_gradient = map(_transform, (_OUTPUT.T, _FILTER.T))
