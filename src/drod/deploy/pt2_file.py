"""A tier as a `torch.export` program, which needs only PyTorch to run."""

import io
from collections.abc import Callable
from pathlib import Path

import torch
from torch.export import ExportedProgram

from drod.deploy.models import Floats


def trace(model: torch.nn.Module, image_size: int) -> ExportedProgram:
    example = torch.zeros(2, 3, image_size, image_size)  # a batch of one would be taken for a constant
    program = torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim("N")},))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds paths of the exporting machine
    return program


def write_pt2(program: ExportedProgram, metadata: dict[str, str], path: Path) -> None:
    # Through memory, because a write that fails inside PyTorch's archive writer aborts the process.
    content = io.BytesIO()
    torch.export.save(program, content, extra_files=metadata)
    path.write_bytes(content.getbuffer())


def open_pt2(path: Path) -> Callable[[Floats], Floats]:
    """Load `path` as a function from inputs to logits. Only for a file just written: loading can run code."""
    with path.open("rb") as file:
        module = torch.export.load(file).module()
    return lambda inputs: module(torch.from_numpy(inputs)).detach().numpy()
