"""A rule in ONNX. It keeps to operators that ONNX Runtime, its web build and OpenCV all run."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from drod._utils.onnx_session import FEATURES, INPUT, OUTPUT
from drod.answers.likeness import (
    BLANK_VARIANCE,
    DISTANCE_SCALE,
    FAR,
    MEAN_STEPS,
    TINY,
    WEIGHT_STEPS,
    squared_lengths,
)
from drod.answers.output import UNKNOWN_SCALE
from drod.answers.rule import Rule, bend_factor

SCORES = "scores"

# A likeness within 1 / _STEEP of the limit counts in part, which float32 cannot tell from the limit anyway.
_STEEP = 1e9


def append_rule(model: ModelProto, rule: Rule) -> None:
    """Give `model` the output `logits` of `Rule.output`, in place of its outputs `scores` and `features`.

    The model's opset must be 18 or newer.
    """
    graph = model.graph
    nodes = _Nodes(graph)
    if rule.calibration.bend is None:
        nodes.add("Identity", SCORES)
    else:
        below_best = nodes.add("Sub", SCORES, nodes.of_rows("ReduceMax", SCORES))
        logits = _logits(nodes, rule, below_best)
        if rule.checks:
            margin = nodes.add("Mul", _margin_of_likeness(nodes, rule, below_best), _STEEP)
            nodes.add("Mul", logits, nodes.add("Clip", margin, UNKNOWN_SCALE, 1))
    graph.node[-1].output[0] = OUTPUT

    scores = next(output for output in graph.output if output.name == SCORES)
    logits_info = helper.make_value_info(OUTPUT, scores.type)
    del graph.output[:]
    graph.output.append(logits_info)


class _Nodes:
    """Appends nodes to a graph. Each method returns the name of its result."""

    def __init__(self, graph: GraphProto) -> None:
        self._graph = graph
        self._constants: dict[tuple[object, ...], str] = {}

    def add(self, operator: str, *inputs: str | float | NDArray[Any], **attributes: Any) -> str:
        names = [one if isinstance(one, str) else self._constant(one) for one in inputs]
        output = f"rule{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def floats(self, steps: NDArray[np.int8]) -> str:
        return self.add("Cast", steps, to=TensorProto.FLOAT)

    def of_rows(self, operator: str, matrix: str) -> str:
        return self.add(operator, matrix, np.array([1], np.int64))

    def squared_lengths(self, matrix: str) -> str:
        return self.of_rows("ReduceSum", self.add("Mul", matrix, matrix))

    def of_best_class(self, values: str | NDArray[Any], below_best: str) -> str:
        return self.of_rows("ReduceMax", self.add("Add", self.add("Mul", below_best, FAR), values))

    def _constant(self, value: float | NDArray[Any]) -> str:
        array = value if isinstance(value, np.ndarray) else np.array(value, np.float32)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._constants:
            self._constants[key] = f"rule/{len(self._constants)}"
            self._graph.initializer.append(numpy_helper.from_array(array, self._constants[key]))
        return self._constants[key]


def _logits(nodes: _Nodes, rule: Rule, below_best: str) -> str:
    add = nodes.add
    fitted = rule.calibration
    if rule.class_scales is not None:
        below_best = add("Mul", below_best, nodes.of_best_class(rule.class_scales[np.newaxis], below_best))
    if not fitted.bend:
        return add("Add", add("Mul", below_best, 1 / fitted.temperature), 1)
    roots = add("Sqrt", add("Add", add("Mul", below_best, -fitted.bend / fitted.temperature), 1))
    return add("Add", add("Mul", add("Add", roots, -1), -bend_factor(fitted.bend)), 1)


def _margin_of_likeness(nodes: _Nodes, rule: Rule, below_best: str) -> str:
    """[N, 1], below 0 for an unknown image."""
    add = nodes.add
    limit = rule.calibration.likeness
    assert rule.means is not None
    assert limit is not None
    features = FEATURES if rule.weights is None else _marking_blanks(nodes)
    directions = add("Div", features, add("Sqrt", add("Add", nodes.squared_lengths(features), TINY)))
    if rule.weights is None:
        products = add("MatMul", directions, nodes.floats(rule.means))
        return add("Add", nodes.of_best_class(add("Mul", products, 1 / MEAN_STEPS), below_best), -limit)
    points = add("Mul", add("Mul", directions, 1 / WEIGHT_STEPS), nodes.floats(rule.weights[np.newaxis]))
    products = add("Mul", add("MatMul", points, nodes.floats(rule.means)), 2 / MEAN_STEPS)
    allowed = np.float32((1 / limit - 1) / DISTANCE_SCALE) - squared_lengths(rule.means)[np.newaxis]
    best = nodes.of_best_class(add("Add", products, allowed), below_best)
    return add("Sub", best, nodes.squared_lengths(points))


def _marking_blanks(nodes: _Nodes) -> str:
    add = nodes.add
    means = add("Flatten", add("GlobalAveragePool", INPUT))
    squares = add("Flatten", add("GlobalAveragePool", add("Mul", INPUT, INPUT)))
    variances = add("Sub", nodes.of_rows("ReduceSum", squares), nodes.squared_lengths(means))
    excess = add("Mul", add("Add", variances, -3 * BLANK_VARIANCE), _STEEP * FAR)
    return add("Add", FEATURES, add("Clip", excess, -FAR, 0))
