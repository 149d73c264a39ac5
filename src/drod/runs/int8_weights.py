"""Stores an ONNX model's weights in int8. Its arithmetic stays in float32."""

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper


def round_weights(model: ModelProto, fewest: int) -> None:
    """Change those convolutions and matrix products that have at least `fewest` weights, in place.

    Each output channel gets its own scale. Rounding the activations as well would ruin a MobileNet.
    """
    graph = model.graph
    axes = {}
    for node in graph.node:
        if node.op_type in ("Conv", "MatMul", "Gemm"):
            is_transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
            axes[node.input[1]] = 0 if node.op_type == "Conv" or is_transposed else -1
    for tensor in [weight for weight in graph.initializer if weight.name in axes and len(weight.dims) > 1]:
        name = tensor.name
        weights = numpy_helper.to_array(tensor)
        if weights.dtype != np.float32 or weights.size < fewest:
            continue
        others = tuple(axis for axis in range(weights.ndim) if axis != axes[name] % weights.ndim)
        largest = np.maximum(np.abs(weights).max(axis=others, keepdims=True), np.float32(1e-30))
        scale = largest / np.float32(127)
        tensor.CopyFrom(numpy_helper.from_array(np.rint(weights / scale).astype(np.int8), f"{name}/int8"))
        graph.initializer.append(numpy_helper.from_array(scale, f"{name}/scale"))
        graph.node.insert(0, helper.make_node("Mul", [f"{name}/float", f"{name}/scale"], [name]))
        graph.node.insert(
            0, helper.make_node("Cast", [f"{name}/int8"], [f"{name}/float"], to=TensorProto.FLOAT)
        )
