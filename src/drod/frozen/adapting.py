"""Brings what the usual exporters write into the one form that drod runs.

That form takes float32 RGB images [N, 3, S, S] from 0 to 1, and gives float32 [N, features].
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper, numpy_helper

from drod.frozen.features import open_session
from drod.frozen.graphs import inputs_of

PIXEL_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.UINT8)

# Enlarging overshoots black and white, and `Cast` rounds down.
_TO_BYTES = (("Max", 0), ("Min", 1), ("Mul", 255), ("Add", 0.5))
_FIRST_LAYERS = ("Conv", "MatMul", "Gemm")
_LIKE_FEATURES = re.compile("pool|embed|feat|cls", re.I)
# Networks expect inputs that span one to five units, around zero.
_LEAST_SPAN, _MOST_OFFSET = 0.05, 16
# How far apart the features of very different pictures are, as one minus their mean cosine.
_TOO_ALIKE, _FAR_MORE = 0.02, 10


def input_shape(model: ModelProto) -> list[int]:
    """As [N, C, H, W], wherever the model has its channels. An axis of any length is 0."""
    shape = _declared_shape(model)
    return [shape[axis] for axis in (0, 3, 1, 2)] if _has_channels_last(shape) else shape


def adapt(model: ModelProto, size: int) -> list[str]:
    """Change `model`, which is to get images of `size`, and return a few words on each change."""
    model.ir_version = max(model.ir_version, 4)  # before that, every weight had to be an input too
    changes = [*_adapt_input(model, size), *_adapt_output(model, size)]
    if _wants_bytes(model, size):
        _prepend(model, [("Mul", {}, np.array(255, np.float32))], size)
        changes.append("its pixels run from 0 to 255")
    return changes


def with_free_batch(model: ModelProto) -> ModelProto:
    """A model that was exported for one image, whose `Reshape`s now keep the number of images."""
    freed = _copy(model)
    constants = {tensor.name: tensor for tensor in freed.graph.initializer}
    constants |= {
        node.output[0]: node.attribute[0].t for node in freed.graph.node if node.op_type == "Constant"
    }
    for number, node in enumerate(freed.graph.node):
        if node.op_type == "Reshape" and (tensor := constants.get(node.input[1])) and tensor.dims:
            shape = numpy_helper.to_array(tensor).copy()
            if shape[0] == 1:
                shape[0], node.input[1] = 0, f"drod/shape{number}"  # 0 keeps the input's length
                freed.graph.initializer.append(numpy_helper.from_array(shape, node.input[1]))
                del node.attribute[:]  # `allowzero` would take that 0 as it stands
    del freed.graph.value_info[:]
    return freed


def in_a_loop(model: ModelProto, size: int) -> ModelProto:
    """Such a model, run on each image in turn. That suits any graph, but not every runtime."""
    looped = _copy(model)
    graph, (pixels,), (features,) = looped.graph, inputs_of(model), model.graph.output
    ends = [_value(pixels.name)], [_value(features.name)]
    body = helper.make_graph(model.graph.node, "one image", *ends, model.graph.initializer)
    graph.Clear()
    graph.name = "each image"
    graph.initializer.append(numpy_helper.from_array(np.array([-1, 1, 3, size, size]), "drod/ones"))
    graph.node.extend(
        [
            helper.make_node("Reshape", ["drod/batch", "drod/ones"], ["drod/each"]),
            helper.make_node("Scan", ["drod/each"], ["drod/all"], body=body, num_scan_inputs=1),
        ]
    )
    graph.input.append(_value("drod/batch", ["N", 3, size, size]))
    graph.output.append(_value("drod/all", ["N", 1, "D"]))
    return looped


def _adapt_input(model: ModelProto, size: int) -> list[str]:
    kind = inputs_of(model)[0].type.tensor_type.elem_type
    steps: list[_Step] = []
    changes = []
    if input_shape(model)[1] == 1:
        steps.append(("Conv", {}, np.array([0.299, 0.587, 0.114], np.float32).reshape(1, 3, 1, 1)))
        changes.append("it takes grey images")
    if _has_channels_last(_declared_shape(model)):
        steps.append(("Transpose", {"perm": [0, 2, 3, 1]}, None))
        changes.append("it takes the channels last")
    if kind == TensorProto.UINT8:
        steps += [(operator, {}, np.array(value, np.float32)) for operator, value in _TO_BYTES]
    if kind != TensorProto.FLOAT:
        steps.append(("Cast", {"to": kind}, None))
        changes.append(f"it takes {TensorProto.DataType.Name(kind).lower()}")
    if steps:
        _prepend(model, steps, size)
    return changes


def _adapt_output(model: ModelProto, size: int) -> list[str]:
    """Keep the one output that is most like features, and average it over its places or tokens."""
    graph = model.graph
    if len(graph.output) == 1 and graph.output[0].type.tensor_type.elem_type == TensorProto.FLOAT:
        sides = [dim.dim_value for dim in graph.output[0].type.tensor_type.shape.dim[1:]]
        if sum(side != 1 for side in sides) == 1:
            return []
    results = dict(zip([value.name for value in graph.output], _run(model, _pictures(size)[:1]), strict=True))

    def rank(name: str) -> tuple[bool, ...]:
        array = results[name]
        is_vector = sum(side > 1 for side in array.shape) == 1
        is_scores = bool(re.search("logit|prob|score|pred", name, re.I))
        return array.dtype.kind == "f", not is_scores, is_vector, bool(_LIKE_FEATURES.search(name))

    name = max(results, key=rank)
    shape, changes = results[name].shape, [f"its output {name} is used"] * (len(results) > 1)
    nodes = [helper.make_node("Cast", [name], ["drod/float"], to=TensorProto.FLOAT)]
    if sum(side > 1 for side in shape) > 1:
        # A map's two sides are equal. Tokens come before their features.
        has_features_first = len(shape) == 4 and shape[2] == shape[3] != shape[1]
        places = [0, 0, -1] if has_features_first else [0, -1, shape[-1]]
        graph.initializer.append(numpy_helper.from_array(np.array(places), "drod/places"))
        nodes += [
            helper.make_node("Reshape", ["drod/float", "drod/places"], ["drod/rows"]),
            helper.make_node(
                "Transpose", ["drod/rows"], ["drod/maps"], perm=[0, 1, 2] if has_features_first else [0, 2, 1]
            ),
            helper.make_node("GlobalAveragePool", ["drod/maps"], ["drod/mean"]),
        ]
        changes.append(f"its output of {'×'.join(map(str, shape[1:]))} is averaged")
    graph.node.extend([*nodes, helper.make_node("Flatten", [nodes[-1].output[0]], ["drod/features"])])
    del graph.output[:]
    graph.output.append(_value("drod/features", ["N", "D"]))
    return changes


def _wants_bytes(model: ModelProto, size: int) -> bool:
    """Whether pixels from 0 to 1 would all look black to the model.

    Its first layer shows a rescaling or a mean that is meant for 0 to 255. Where an exporter has folded those
    into the weights, the features show it.
    """
    pictures = _pictures(size)
    if start := _until_first_layer(model):
        black, white = (_run(start, np.full_like(pictures[:1], level))[0].astype(float) for level in (0, 1))
        span = np.abs(white - black).max()
        if abs(span - 1) > 0.01 or black.any():  # it scales its pixels
            return bool(span > 0 and (span < _LEAST_SPAN or np.abs(black).max() > _MOST_OFFSET * span))
    return _sees_bytes_better(model, pictures)


def _sees_bytes_better(model: ModelProto, pictures: NDArray[np.float32]) -> bool:
    def spread(white: int) -> float:
        rows = np.stack(
            [_run(model, white * picture[np.newaxis], session)[0].ravel() for picture in pictures]
        )
        with np.errstate(all="ignore"):
            rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        return float(1 - (rows @ rows.T)[np.triu_indices(len(rows), 1)].mean())

    session = open_session(model.SerializeToString(), threads=1)
    return (own := spread(1)) < _TOO_ALIKE and spread(255) > _FAR_MORE * own


def _pictures(size: int) -> NDArray[np.float32]:
    """[8, 3, S, S] from 0 to 1: checks of different sizes and colours."""
    rng, steps = np.random.default_rng(0), np.arange(size)
    cells = [steps * count // size for count in (2, 3, 4, 6, 8, 12, 16, 24)]
    return np.stack([rng.random((3, 24, 24), np.float32)[:, own][:, :, own] for own in cells])


def _run(model: ModelProto, images: NDArray[np.float32], session: Any = None) -> list[NDArray[Any]]:
    session = session or open_session(model.SerializeToString(), threads=1)
    return list(session.run(None, {inputs_of(model)[0].name: images}))


def _until_first_layer(model: ModelProto) -> ModelProto | None:
    """The part of `model` that prepares the pixels, if it has one."""
    reached = {inputs_of(model)[0].name}
    for place, node in enumerate(model.graph.node):
        if not (inputs := [name for name in node.input if name in reached]):
            continue
        if node.op_type not in _FIRST_LAYERS or node.input[1].startswith("drod/"):
            reached |= set(node.output)
        elif len(reached) > 1:
            nodes = model.graph.node[:place]
            used = {name for earlier in nodes for name in earlier.input}
            weights = [tensor for tensor in model.graph.initializer if tensor.name in used]
            outputs = [onnx.ValueInfoProto(name=inputs[0])]
            graph = helper.make_graph(nodes, "start", inputs_of(model), outputs, weights)
            return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
        else:
            break
    return None


_Step = tuple[str, dict[str, Any], NDArray[Any] | None]
"""An operator, its attributes, and its second input if it has one."""


def _prepend(model: ModelProto, steps: Sequence[_Step], size: int) -> None:
    """Give `model` a new input in drod's form, from which `steps` lead to its old one."""
    graph, (old,) = model.graph, inputs_of(model)
    names = [f"drod/{len(graph.node)}/{number}" for number in range(len(steps))] + [old.name]
    for number, (operator, attributes, constant) in enumerate(steps):
        inputs = [names[number]]
        if constant is not None:
            inputs.append(f"{names[number]}/constant")
            graph.initializer.append(numpy_helper.from_array(constant, inputs[1]))
        graph.node.insert(number, helper.make_node(operator, inputs, [names[number + 1]], **attributes))
    old.CopyFrom(_value(names[0], [input_shape(model)[0] or "N", 3, size, size]))


def _declared_shape(model: ModelProto) -> list[int]:
    return [max(0, dim.dim_value) for dim in inputs_of(model)[0].type.tensor_type.shape.dim]


def _has_channels_last(shape: Sequence[int]) -> bool:
    return len(shape) == 4 and shape[3] in (1, 3) and shape[1] not in (1, 3)


def _value(name: str, shape: Sequence[int | str] | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def _copy(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy
