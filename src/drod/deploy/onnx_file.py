"""A tier as an ONNX model, in float32 or int8. This module needs the extra `onnx`."""

import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from torch.export import ExportedProgram

from drod.deploy.models import Floats

INPUT, OUTPUT = "images", "logits"

# The oldest that PyTorch's exporter writes directly, so that runtimes on older devices can read the file.
_OPSET, _IR_VERSION = 18, 8


def write_onnx(
    program: ExportedProgram, metadata: dict[str, str], path: Path, calibration: Iterator[Floats] | None
) -> None:
    """Write `program` as ONNX. With `calibration` inputs for the activations' ranges, quantise it to int8."""
    with _quiet():
        exported = torch.onnx.export(
            program,
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_shapes=({0: "N"},),
            opset_version=_OPSET,
            verbose=False,
        )
        assert exported is not None
        model = exported.model_proto
        _strip(model)
        if calibration is not None:
            model = _quantised(model, calibration)
    onnx.helper.set_model_props(model, metadata)
    path.write_bytes(model.SerializeToString())


def open_onnx(path: Path) -> Callable[[Floats], Floats]:
    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    return lambda inputs: session.run([OUTPUT], {INPUT: inputs})[0]


def _strip(model: onnx.ModelProto) -> None:
    """Remove the exporter's debugging metadata, which is larger than a small tier's weights."""
    graph = model.graph
    del graph.value_info[:]
    for parts in ([graph], graph.node, graph.input, graph.output, graph.initializer):
        for part in parts:
            del part.metadata_props[:]
    model.ir_version = _IR_VERSION


def _quantised(model: onnx.ModelProto, calibration: Iterator[Floats]) -> onnx.ModelProto:
    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Floats] | None:
            return next(({INPUT: inputs} for inputs in calibration), None)

    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        # Weights keep to 7 bits, or else sums saturate on x86 processors without VNNI.
        quantization.quantize_static(source, target, Reader(), per_channel=True, reduce_range=True)
        quantised = onnx.load(target)
    _strip(quantised)
    return quantised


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
