"""A unit in plain PyTorch operations. This is the reference that the faster kernels are tested against."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from drod.backbones import Unit


class Norm(NamedTuple):
    """A BatchNorm in training mode."""

    scale: Tensor
    shift: Tensor
    running: Tensor
    """Mean and variance [2, channels], moved in place towards the batch's."""
    momentum: float
    eps: float


@dataclass(frozen=True)
class Kernels:
    dtype: torch.dtype = torch.float32
    """Of activations and of the convolutions' copies of the weights. Master weights stay float32."""
    memory_format: torch.memory_format = torch.contiguous_format

    def activations(self, images: Tensor) -> Tensor:
        """Normalised images [N, 3, H, W] in the precision and layout that the units work in."""
        return images.to(self.dtype).contiguous(memory_format=self.memory_format)

    def working_copy(self, tensor: Tensor) -> Tensor:
        """A client's own copy of a weight, in the layout that its steps read fastest."""
        return tensor.clone(
            memory_format=self.memory_format if tensor.dim() == 4 else torch.contiguous_format
        )

    def train(self, unit: Unit, x: Tensor, residual: Tensor | None, weight: Tensor, norm: Norm) -> Tensor:
        mean, variance = norm.running
        convolved = self.convolve(unit, x, weight)
        normalised = F.batch_norm(
            convolved, mean, variance, norm.scale, norm.shift, True, norm.momentum, norm.eps
        )
        return _finish(unit, normalised, residual)

    def infer(self, unit: Unit, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor) -> Tensor:
        """Run a unit whose BatchNorm is folded into `weight` and `bias`."""
        return _finish(unit, self.convolve(unit, x, weight, bias.to(self.dtype)), residual)

    def convolve(self, unit: Unit, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = weight.to(self.dtype).contiguous(memory_format=self.memory_format)
        return F.conv2d(x, weight, bias, unit.stride, unit.kernel // 2)


def _finish(unit: Unit, y: Tensor, residual: Tensor | None) -> Tensor:
    if residual is not None:
        y = y.add_(residual)
    return y.relu_() if unit.relu else y
