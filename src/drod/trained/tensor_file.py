"""The files of `array_file` with PyTorch's tensors, whose types NumPy does not all have."""

from functools import partial

import safetensors.torch
import torch

from drod.nn.tensors import Tensors
from drod.runs.array_file import Framework, read_arrays, write_arrays

_TORCH = Framework(
    "pt", safetensors.torch.save, torch.clone, lambda t: t.reshape(-1).view(torch.uint8).numpy()
)

read_tensors = partial(read_arrays, framework=_TORCH)
write_tensors = partial(write_arrays, framework=_TORCH)


def snapshot(tensors: Tensors) -> Tensors:
    """Contiguous copies on the CPU, which `write_tensors` needs and later training cannot change."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
