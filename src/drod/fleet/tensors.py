"""Between PyTorch's tensors, which train, and NumPy's arrays, which cross the wire."""

import torch

from drod.fleet.wire import Arrays
from drod.nn.tensors import Tensors


def to_arrays(tensors: Tensors) -> Arrays:
    """NumPy has no bfloat16, so that is sent as float32, which holds it exactly."""
    return {
        name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
        for name, tensor in tensors.items()
    }


def to_tensors(arrays: Arrays, device: torch.device | str = "cpu") -> Tensors:
    # Copied, because some kernels' rounding depends on alignment, and PyTorch aligns its own memory.
    return {name: torch.tensor(array, device=device) for name, array in arrays.items()}
