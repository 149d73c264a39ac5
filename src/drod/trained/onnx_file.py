"""A tier as an ONNX model, in float32 or int8. This module needs the extra `onnx`."""

import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
import torch
from onnxruntime import quantization
from torch.export import ExportedProgram

from drod._utils.machine import usable_cores
from drod._utils.onnx_session import FEATURES, INPUT, OUTPUT, open_session
from drod.answers.graph import SCORES, append_rule
from drod.answers.rule import Rule
from drod.runs.int8_weights import round_weights
from drod.runs.model import Floats
from drod.runs.portable_onnx import make_portable

# The oldest that PyTorch's exporter writes directly, so that runtimes on older devices can read the file.
_OPSET = 18
_IR_VERSION = 8
_FEWEST_TO_ROUND = 64
# OpenCV 4 gets the other layers wrong in int8, with no error.
_QUANTISED_LAYERS = ["Add", "Conv", "Relu"]


def write_onnx(
    program: ExportedProgram,
    rule: Rule,
    metadata: dict[str, str],
    path: Path,
    calibration: Iterator[Floats] | None,
) -> None:
    """Write a traced `Classifier` and its `rule`. Given inputs for the activations' ranges, it is in int8."""
    with _quiet():
        exported = torch.onnx.export(
            program,
            input_names=[INPUT],
            output_names=[SCORES, FEATURES],
            dynamic_shapes=({0: "N"},),
            opset_version=_OPSET,
            verbose=False,
        )
        assert exported is not None
        model = exported.model_proto
        _strip(model)
        if calibration is not None and _can_round_activations(model):
            model = _quantised(model, calibration)
        elif calibration is not None:
            round_weights(model, _FEWEST_TO_ROUND)
    make_portable(model)
    append_rule(model, rule)
    _shorten_names(model.graph)
    onnx.helper.set_model_props(model, metadata)
    path.write_bytes(model.SerializeToString())


def open_onnx(path: Path) -> Callable[[Floats], Floats]:
    session = open_session(path.read_bytes(), usable_cores())
    return lambda inputs: session.run([OUTPUT], {INPUT: inputs})[0]


def _strip(model: onnx.ModelProto) -> None:
    """Remove the exporter's debugging metadata, which is larger than a small tier's weights."""
    graph = model.graph
    del graph.value_info[:]
    for parts in ([graph], graph.node, graph.input, graph.output, graph.initializer):
        for part in parts:
            del part.metadata_props[:]
    model.ir_version = _IR_VERSION


def _can_round_activations(model: onnx.ModelProto) -> bool:
    """No one scale suits all the channels of a depthwise layer, and OpenCV 4 fails on int8 attention."""
    nodes = model.graph.node
    is_grouped = any(field.name == "group" and field.i > 1 for node in nodes for field in node.attribute)
    return not (is_grouped or any(node.op_type == "MatMul" for node in nodes))


def _quantised(model: onnx.ModelProto, calibration: Iterator[Floats]) -> onnx.ModelProto:
    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Floats] | None:
            return next(({INPUT: inputs} for inputs in calibration), None)

    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "float.onnx")
        target = Path(folder, "int8.onnx")
        onnx.save(model, source)
        # Weights keep to 7 bits, or else sums saturate on x86 processors without VNNI.
        quantization.quantize_static(
            source,
            target,
            Reader(),
            op_types_to_quantize=_QUANTISED_LAYERS,
            per_channel=True,
            reduce_range=True,
        )
        quantised = onnx.load(target)
    _strip(quantised)
    _drop_redundant_constants(quantised.graph)
    return quantised


def _drop_redundant_constants(graph: onnx.GraphProto) -> None:
    """Leave out what the quantiser stores for each channel though it follows from the rest.

    A bias has the zero point 0, which is the default, and the scale of its layer's input times that of the
    weight. With narrow layers these would be a tenth of the file.
    """
    maker = {node.output[0]: node for node in graph.node}
    products = []
    for layer in graph.node:
        sources = [maker.get(name) for name in layer.input]
        quantised = [node for node in sources if node and node.op_type == "DequantizeLinear"]
        if layer.op_type == "Conv" and len(quantised) == 3:
            inputs, weight, bias = quantised
            scale = f"{bias.input[1]}_product"
            products.append(onnx.helper.make_node("Mul", [inputs.input[1], weight.input[1]], [scale]))
            bias.input[1] = scale
            del bias.input[2:]
    for product in products:
        graph.node.insert(0, product)


def _shorten_names(graph: onnx.GraphProto) -> None:
    """Number the inner tensors. The exporter's and the quantiser's names would be a tenth of a small file."""
    names = {"": "", INPUT: INPUT, FEATURES: FEATURES, OUTPUT: OUTPUT}

    def short(name: str) -> str:
        return names.setdefault(name, f"{len(names):x}")

    for tensor in graph.initializer:
        tensor.name = short(tensor.name)
    for node in graph.node:
        node.ClearField("name")
        node.input[:] = [short(name) for name in node.input]
        node.output[:] = [short(name) for name in node.output]


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter and the quantiser, whose advice does not apply. The file is checked instead."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
