"""Opens ONNX graphs in ONNX Runtime, which needs neither PyTorch nor the package `onnx`."""

import io
import os
from pathlib import Path
from typing import Any

INPUT = "images"
FEATURES = "features"
OUTPUT = "logits"

_GRAPH_FIELD, _OUTPUT_FIELD, _NAME_FIELD = 7, 12, 1


def open_session(content: bytes, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # faults arrive as exceptions
    # Several sessions take turns, and the idle ones' threads would spin on the cores that the busy one needs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Weights that a graph seeks in other files are sought where there can be none.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def with_features(export: Path) -> bytes:
    """The file's content, with its inner tensor `features` as a second output.

    Protobuf merges messages that follow each other, so this appends a model that has only that output.
    """
    message = FEATURES.encode()
    for field in (_NAME_FIELD, _OUTPUT_FIELD, _GRAPH_FIELD):
        message = bytes([field << 3 | 2, len(message)]) + message
    content = io.BytesIO(export.read_bytes())  # grows in place, where `+` would copy the weights
    content.seek(0, io.SEEK_END)
    content.write(message)
    return content.getvalue()
