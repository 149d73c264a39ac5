"""Computes a convolution with its BatchNorm. All kernels are tested against the plain `TorchKernels()`."""

import math
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from drod.nn.layers import TrainMode, Unit
from drod.nn.tensors import Tensors

Activations = TypeVar("Activations")


class Norm(NamedTuple):
    """A BatchNorm in training mode."""

    scale: Tensor
    shift: Tensor
    running: Tensor
    """Mean and variance [2, channels], moved in place towards the batch's."""
    momentum: float
    eps: float


@dataclass(frozen=True)
class Kernels(Generic[Activations]):
    dtype: torch.dtype = torch.float32
    """Of activations and of the convolutions' copies of the weights. Master weights stay float32."""

    def prepare(self) -> None:
        """Do any slow set-up now, so that it does not count as training time."""

    def activations(self, images: Tensor) -> Activations:
        """Normalised images [N, 3, H, W] in the precision and layout that the units work in."""
        raise NotImplementedError

    def working_copy(self, tensor: Tensor) -> Tensor:
        """A client's own copy of a weight, in the layout that its steps read fastest."""
        raise NotImplementedError

    def run(
        self,
        unit: Unit,
        x: Activations,
        residual: Activations | None,
        weights: Tensors,
        train: TrainMode | None,
    ) -> Activations:
        """Run `unit`, adding `residual` before its ReLU. Without `train`, `weights` are folded."""
        name, weight = unit.name, weights[f"{unit.name}.weight"]
        if train is None:
            return self.infer(unit, x, residual, weight, weights[f"{name}.bias"])
        scale, shift, running = weights[f"{name}.scale"], weights[f"{name}.shift"], train.statistics[name]
        return self.train(unit, x, residual, weight, Norm(scale, shift, running, train.momentum, train.eps))

    def train(
        self, unit: Unit, x: Activations, residual: Activations | None, weight: Tensor, norm: Norm
    ) -> Activations:
        raise NotImplementedError

    def infer(
        self, unit: Unit, x: Activations, residual: Activations | None, weight: Tensor, bias: Tensor
    ) -> Activations:
        """Run a unit with its BatchNorm folded into `weight` and `bias`. It need not have gradients."""
        raise NotImplementedError

    def shrink(self, x: Activations, side: int) -> Activations:
        """Scale bilinearly, which every runtime can do, and which is smooth down to half the side."""
        raise NotImplementedError

    def max_pool(self, x: Activations) -> Activations:
        raise NotImplementedError

    def average(self, x: Activations) -> Tensor:
        """The mean over pixels, as float32 [N, channels]."""
        raise NotImplementedError


AnyKernels = Kernels[Any]


@dataclass(frozen=True)
class TorchKernels(Kernels[Tensor]):
    memory_format: torch.memory_format = torch.contiguous_format

    def activations(self, images: Tensor) -> Tensor:
        return images.to(self.dtype).contiguous(memory_format=self.memory_format)

    def working_copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone(
            memory_format=self.memory_format if tensor.dim() == 4 else torch.contiguous_format
        )

    def train(self, unit: Unit, x: Tensor, residual: Tensor | None, weight: Tensor, norm: Norm) -> Tensor:
        (mean, variance), y = norm.running, self.convolve(unit, x, weight)
        y = F.batch_norm(y, mean, variance, norm.scale, norm.shift, True, norm.momentum, norm.eps)
        return _finish(unit, y, residual)

    def infer(self, unit: Unit, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor) -> Tensor:
        return _finish(unit, self.convolve(unit, x, weight, bias.to(self.dtype)), residual)

    def shrink(self, x: Tensor, side: int) -> Tensor:
        return F.interpolate(x, (side, side), mode="bilinear", align_corners=False)

    def max_pool(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, kernel_size=3, stride=2, padding=1)

    def average(self, x: Tensor) -> Tensor:
        return x.float().mean(dim=(2, 3))

    def convolve(self, unit: Unit, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = weight.to(self.dtype).contiguous(memory_format=self.memory_format)
        if unit.kernel == 1 and self.memory_format == torch.channels_last:
            # On AVX2, PyTorch 2.13 corrupts the heap in the gradient of a narrow, strided 1×1 convolution.
            return F.conv2d(x[:, :, :: unit.stride, :: unit.stride], weight, bias)
        # A stride does nothing on a single pixel, and there PyTorch 2.13 gets bf16 weight gradients wrong.
        stride, groups = min(unit.stride, x.shape[2]), len(weight) if unit.depthwise else 1
        return F.conv2d(x, weight, bias, stride, unit.kernel // 2, groups=groups)


def _finish(unit: Unit, y: Tensor, residual: Tensor | None) -> Tensor:
    if residual is not None:
        y = y.add_(residual)
    if not unit.relu:
        return y
    return y.relu_() if unit.ceiling == math.inf else F.hardtanh(y, 0.0, unit.ceiling)
