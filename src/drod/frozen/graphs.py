"""The ONNX graphs that drod builds: an encoder with its resizing, and a tier's encoders with their head."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, compose, helper, numpy_helper, version_converter
from PIL import Image

from drod._utils.onnx_session import FEATURES, INPUT
from drod._utils.protobuf import parts
from drod.answers.graph import SCORES
from drod.frozen.features import STEPS

# The first whose Resize smooths what it shrinks, and the one that the trained learner's exports have.
_OPSET = 18
_STANDARD_DOMAINS = ("", "ai.onnx")


def foreign_operators(model: ModelProto) -> list[str]:
    nodes = (part for part in parts(model) if isinstance(part, onnx.NodeProto))
    return sorted({f"{node.domain}.{node.op_type}" for node in nodes if node.domain not in _STANDARD_DOMAINS})


def external_files(model: ModelProto) -> list[str]:
    """Where the model says that its other weights are."""
    tensors = (part for part in parts(model) if isinstance(part, TensorProto))
    outside = (tensor.external_data for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL)
    return sorted({{entry.key: entry.value for entry in own}.get("location", "") for own in outside})


def inputs_of(model: ModelProto) -> list[onnx.ValueInfoProto]:
    """Older exporters list the weights among the inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def with_resizing(encoder: ModelProto, size: int, image_size: int) -> ModelProto:
    """Images [N, 3, image_size, image_size] in [0, 1] to features [N, D] of length 1, in whole `STEPS`."""
    inner = compose.add_prefix(_at_opset(encoder, _OPSET), "encoder/")
    (pixels,) = inputs_of(inner)
    (output,) = inner.graph.output
    constants: dict[str, NDArray[Any]] = {
        "size": np.array([size, size], np.int64),
        "tiny": np.array(1e-12, np.float32),
        "steps": np.array(STEPS, np.float32),
        "rows": np.array([1], np.int64),
    }
    if size < image_size:
        smooth: dict[str, Any] = {"axes": [2, 3], "mode": "linear", "antialias": 1}
        resize = [helper.make_node("Resize", [INPUT, "", "", "size"], [pixels.name], **smooth)]
    else:
        del constants["size"]
        resize = [helper.make_node("Identity", [INPUT], [pixels.name])]
    if size > image_size:
        # Bicubic, as two matrix products. ONNX Runtime's own takes longer than a small encoder.
        across = Image.fromarray(np.eye(image_size, dtype=np.float32))
        constants["across"] = np.array(across.resize((size, image_size), Image.Resampling.BICUBIC))
        constants["down"] = constants["across"].T
        resize = [
            helper.make_node("MatMul", [INPUT, "across"], ["wide"]),
            helper.make_node("MatMul", ["down", "wide"], [pixels.name]),
        ]
    nodes = [
        *resize,
        *inner.graph.node,
        helper.make_node("Flatten", [output.name], ["flat"]),
        helper.make_node("ReduceL2", ["flat", "rows"], ["length"]),
        helper.make_node("Max", ["length", "tiny"], ["divisor"]),
        helper.make_node("Div", ["flat", "divisor"], ["unit"]),
        helper.make_node("Mul", ["unit", "steps"], ["scaled"]),
        helper.make_node("Round", ["scaled"], [FEATURES]),
    ]
    return _model([inner], nodes, constants, image_size, {FEATURES: "D"})


def with_head(
    encoders: Sequence[ModelProto], weights: NDArray[np.float32], bias: NDArray[np.float32], image_size: int
) -> ModelProto:
    """Images to `scores` and `features`. `weights` [D, classes] follow the order of `encoders`."""
    opset = max(map(_opset, encoders))
    inner = [
        compose.add_prefix(_at_opset(encoder, opset), f"{index}/") for index, encoder in enumerate(encoders)
    ]
    nodes = [helper.make_node("Identity", [INPUT], [encoder.graph.input[0].name]) for encoder in inner]
    nodes += [node for encoder in inner for node in encoder.graph.node]
    nodes += [
        helper.make_node("Concat", [encoder.graph.output[0].name for encoder in inner], [FEATURES], axis=1),
        helper.make_node("Gemm", [FEATURES, "weights", "bias"], [SCORES]),
    ]
    outputs: dict[str, int | str] = {SCORES: len(bias), FEATURES: len(weights)}
    return _model(inner, nodes, {"weights": weights / STEPS, "bias": bias}, image_size, outputs)


def count_parameters(model: ModelProto) -> int:
    tensors = (part for part in parts(model) if isinstance(part, TensorProto))
    return sum(int(np.prod(tensor.dims)) for tensor in tensors if tensor.data_type != TensorProto.INT64)


def count_multiply_adds(model: ModelProto) -> int:
    """Of the convolutions and matrix products for one image, as far as ONNX can infer their shapes."""
    single = ModelProto()
    single.CopyFrom(model)
    single.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    graph = onnx.shape_inference.infer_shapes(single, data_prop=True).graph
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info):
        shapes[value.name] = [dim.dim_value or 1 for dim in value.type.tensor_type.shape.dim]
    total = 0
    for node in graph.node:
        if node.op_type in ("Conv", "MatMul", "Gemm"):
            left, right, output = (shapes.get(name) or [0] for name in (*node.input[:2], node.output[0]))
            total += int(np.prod(output)) * int(np.prod(right[1:]) if node.op_type == "Conv" else left[-1])
    return total


def _opset(model: ModelProto) -> int:
    return max(
        (int(opset.version) for opset in model.opset_import if opset.domain in _STANDARD_DOMAINS), default=0
    )


def _at_opset(model: ModelProto, opset: int) -> ModelProto:
    """One graph has one version of the operators, so older parts are raised to it."""
    return model if _opset(model) >= opset else version_converter.convert_version(model, opset)


def _model(
    inner: Sequence[ModelProto],
    nodes: Sequence[onnx.NodeProto],
    constants: dict[str, NDArray[Any]],
    image_size: int,
    outputs: dict[str, int | str],
) -> ModelProto:
    graph = helper.make_graph(
        nodes,
        "drod",
        [helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["N", 3, image_size, image_size])],
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", width])
            for name, width in outputs.items()
        ],
        [
            *(tensor for encoder in inner for tensor in encoder.graph.initializer),
            *(numpy_helper.from_array(array, name) for name, array in constants.items()),
        ],
    )
    opsets = [helper.make_opsetid("", _opset(inner[0]))]
    return helper.make_model(graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets))
