"""Rewrites the operators that OpenCV's `dnn` refuses or gets wrong, so that one file runs everywhere."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper, numpy_helper

from drod._utils.protobuf import parts


def make_portable(model: ModelProto) -> None:
    """Change `model` in place. It computes the same, up to rounding."""
    builder = _Builder(model)
    for node in model.graph.node:
        rewrite = _REWRITES.get(node.op_type)
        if rewrite and rewrite(builder, node):
            builder.nodes[-1].output[0] = node.output[0]
        else:
            builder.nodes.append(node)
    del model.graph.node[:]
    model.graph.node.extend(builder.nodes)
    # ONNX Runtime warns of each constant that nothing reads.
    used = {name for part in parts(model.graph) if isinstance(part, NodeProto) for name in part.input}
    for place in reversed(range(len(model.graph.initializer))):
        if model.graph.initializer[place].name not in used:
            del model.graph.initializer[place]


class _Builder:
    """Collects the nodes of the rewritten graph, and adds its new constants to the model."""

    def __init__(self, model: ModelProto) -> None:
        self.nodes: list[NodeProto] = []
        self.image_size: int = model.graph.input[0].type.tensor_type.shape.dim[-1].dim_value
        self._graph = model.graph
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}

    def add(self, operator: str, *inputs: str | np.float32 | NDArray[Any], **attributes: Any) -> str:
        """Append a node, whose `inputs` are names or values. Returns the name of its output."""
        output = f"portable/{len(self.nodes)}"
        names = []
        for place, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{output}/{place}")
            if not isinstance(value, str):
                self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), names[-1]))
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def constant(self, name: str) -> NDArray[Any] | None:
        return numpy_helper.to_array(self._constants[name]) if name in self._constants else None

    def is_image(self, name: str) -> bool:
        """Whether that tensor is the model's input, under any name."""
        while source := [n.input[0] for n in self.nodes if n.op_type == "Identity" and n.output[0] == name]:
            name = source[0]
        return bool(name == self._graph.input[0].name)

    def scale_image(self, image: str, across: NDArray[np.float32]) -> str:
        """[N, 3, S, S] to [N, 3, T, T], by the weights `across` [S, T] along each side in turn."""
        for _ in range(2):
            image = self.add("Transpose", self.add("MatMul", image, across), perm=[0, 1, 3, 2])
        return image


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _hard_sigmoid(builder: _Builder, node: NodeProto) -> str:
    """OpenCV fuses this gate of MobileNetV3 into the layer before, and answers wrongly with no error."""
    given = _attributes(node)
    scaled = builder.add("Mul", node.input[0], np.float32(given.get("alpha", 0.2)))
    shifted = builder.add("Add", scaled, np.float32(given.get("beta", 0.5)))
    return builder.add("Clip", shifted, np.float32(0), np.float32(1))


def _resize(builder: _Builder, node: NodeProto) -> str | None:
    """OpenCV knows neither `antialias` nor `axes`, with which an encoder's image is shrunk."""
    given = _attributes(node)
    sizes = builder.constant(node.input[-1])
    if given != {"antialias": 1, "axes": [2, 3], "mode": b"linear"} or not builder.is_image(node.input[0]):
        return None
    assert sizes is not None
    return builder.scale_image(node.input[0], _smoothing_weights(builder.image_size, int(sizes[-1])))


def _smoothing_weights(source: int, target: int) -> NDArray[np.float32]:
    """[source, target], as ONNX defines them: a triangle for each new pixel, with the edge repeated."""
    step = source / target
    places = np.arange(-source, 2 * source)
    centres = (np.arange(target) + 0.5) * step - 0.5
    triangles = np.maximum(0, 1 - np.abs(places[:, None] - centres) / step)
    weights = np.zeros((source, target), np.float32)
    np.add.at(weights, places.clip(0, source - 1), triangles / triangles.sum(axis=0))
    return weights


def _erf(builder: _Builder, node: NodeProto) -> str:
    """OpenCV crashes on PyTorch's spelling of GELU. The Identity hides it, and ONNX Runtime sees through."""
    return builder.add("Identity", builder.add("Erf", node.input[0]))


def _shape(builder: _Builder, node: NodeProto) -> str | None:
    """OpenCV 4 overlooks `start` and `end`."""
    if not (given := _attributes(node)):
        return None
    ends = (
        np.array([given.get(name, default)], np.int64) for name, default in (("start", 0), ("end", 2**31 - 1))
    )
    return builder.add("Slice", builder.add("Shape", node.input[0]), *ends)


_REWRITES: dict[str, Callable[[_Builder, NodeProto], str | None]] = {
    "Erf": _erf,
    "HardSigmoid": _hard_sigmoid,
    "Resize": _resize,
    "Shape": _shape,
}
"""Each appends the nodes that replace one, and returns their output, or else None to keep the node."""
