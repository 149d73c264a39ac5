"""A rule in ONNX. It keeps to operators that ONNX Runtime, its web build and OpenCV all run."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper, numpy_helper

from drod._utils.onnx_session import FEATURES, OUTPUT
from drod.answers.likeness import FAR, MEAN_STEPS, TINY
from drod.answers.rule import UNKNOWN_SCALE, Rule, bend_factor

SCORES = "scores"

# A likeness within 1 / _STEEP of the limit counts in part, which float32 cannot tell from the limit anyway.
_STEEP = 1e9


def append_rule(model: ModelProto, rule: Rule) -> None:
    """Give `model` the output `logits` of `Rule.output`, in place of its outputs `scores` and `features`.

    The model's opset must be 18 or newer.
    """
    graph = model.graph
    fitted = rule.calibration

    def add(operator: str, *inputs: str | float | NDArray[Any], **attributes: Any) -> str:
        names = [one if isinstance(one, str) else constant(one) for one in inputs]
        graph.node.append(helper.make_node(operator, names, [f"rule{len(graph.node)}"], **attributes))
        return str(graph.node[-1].output[0])

    def constant(value: float | NDArray[Any]) -> str:
        array = value if isinstance(value, np.ndarray) else np.array(value, np.float32)
        graph.initializer.append(numpy_helper.from_array(array, f"rule/{len(graph.initializer)}"))
        return str(graph.initializer[-1].name)

    if fitted.bend is None:
        add("Identity", SCORES)
    else:
        rows = constant(np.array([1], np.int64))
        below_best = add("Sub", SCORES, add("ReduceMax", SCORES, rows))

        def of_best_class(values: str | NDArray[Any]) -> str:
            return add("ReduceMax", add("Add", add("Mul", below_best, FAR), values), rows)

        scaled = below_best
        if rule.class_scales is not None:
            scaled = add("Mul", below_best, of_best_class(rule.class_scales[np.newaxis]))
        if fitted.bend:
            roots = add("Sqrt", add("Add", add("Mul", scaled, -fitted.bend / fitted.temperature), 1))
            logits = add("Add", add("Mul", add("Add", roots, -1), -bend_factor(fitted.bend)), 1)
        else:
            logits = add("Add", add("Mul", scaled, 1 / fitted.temperature), 1)
        if rule.means is not None and fitted.likeness is not None:
            lengths = add("Sqrt", add("Add", add("ReduceSum", add("Mul", FEATURES, FEATURES), rows), TINY))
            products = add("MatMul", FEATURES, add("Cast", rule.means, to=TensorProto.FLOAT))
            cosines = add("Div", products, add("Mul", lengths, MEAN_STEPS))
            margin = add("Mul", add("Add", of_best_class(cosines), -fitted.likeness), _STEEP)
            add("Mul", logits, add("Clip", margin, UNKNOWN_SCALE, 1))
    graph.node[-1].output[0] = OUTPUT

    outputs = {output.name: output for output in graph.output}
    logits_info = helper.make_value_info(OUTPUT, outputs[SCORES].type)
    del graph.output[:]
    graph.output.append(logits_info)
