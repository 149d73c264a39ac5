"""The compiled kernels behind the interface of `Kernels`, with their gradients."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from drod.nn.engine.kernels import Kernels, Norm, TorchKernels
from drod.nn.engine.simd import convolution, norm
from drod.nn.engine.simd.products import NO_ENDING
from drod.nn.engine.simd.vectors import LANES, empty
from drod.nn.layers import Unit


class Lanes(NamedTuple):
    values: Tensor
    """Float32 [side², blocks, channels, LANES], or bf16 [side², blocks, pairs of channels, 2 · LANES]."""
    channels: int
    images: int
    """How many of the lanes, counted through the blocks, are in use. In training the others hold zeros."""

    @property
    def side(self) -> int:
        return math.isqrt(len(self.values))

    def planes(self) -> Tensor:
        """[1, every channel of every lane, side, side] in channels-last, without a copy."""
        return self.values.view(1, self.side, self.side, -1).permute(0, 3, 1, 2)

    def with_planes(self, planes: Tensor) -> "Lanes":
        return self._replace(
            values=planes.permute(0, 2, 3, 1).reshape(-1, *self.values.shape[1:]).contiguous()
        )


@dataclass(frozen=True)
class SimdKernels(Kernels[Lanes]):
    def prepare(self) -> None:
        """Run each kernel once, which compiles it or loads it from the cache."""
        weight, scale = torch.zeros(1, 1, 3, 3, requires_grad=True), torch.ones(1)
        for depthwise in (False, True):
            unit = Unit("", "", "", kernel=3, stride=1, side=4, depthwise=depthwise)
            with torch.enable_grad():
                x = self.activations(torch.zeros(64, 1, 4, 4, requires_grad=True))
                out = self.train(unit, x, None, weight, Norm(scale, scale, torch.ones(2, 1), 0.0, 1.0))
                out.values.sum().backward()
            self.infer(unit, x._replace(values=x.values.detach()), None, weight.detach(), scale)

    def activations(self, images: Tensor) -> Lanes:
        (count, channels), group = images.shape[:2], 4 // self.dtype.itemsize
        planes, padding = images.flatten(2).to(self.dtype), (0, 0, 0, -channels % group, 0, -count % LANES)
        padded = F.pad(planes, padding) if any(padding) else planes
        blocks = padded.unflatten(1, (-1, group)).unflatten(0, (-1, LANES))
        rows = blocks.transpose(1, 2).contiguous()
        by_pixel = rows.flatten(0, 3).T.contiguous()  # PyTorch transposes a matrix four times as fast
        return Lanes(by_pixel.view(len(by_pixel), *rows.shape[:2], -1), channels, count)

    def working_copy(self, tensor: Tensor) -> Tensor:
        if tensor.dim() != 4:
            return tensor.clone()
        return tensor.permute(2, 3, 0, 1).clone(memory_format=torch.contiguous_format).permute(2, 3, 0, 1)

    def train(self, unit: Unit, x: Lanes, residual: Lanes | None, weight: Tensor, norm: Norm) -> Lanes:
        added = None if residual is None else residual.values
        values = _Unit.apply(x.values, added, weight, norm.scale, norm.shift, (unit, norm, x.images))
        return Lanes(values, len(weight), x.images)

    def infer(self, unit: Unit, x: Lanes, residual: Lanes | None, weight: Tensor, bias: Tensor) -> Lanes:
        inputs = _array(x.values)
        if residual is None and convolution.takes_ending(unit, inputs):
            limits = (0, unit.ceiling) if unit.relu else (-math.inf, math.inf)
            ending = np.concatenate([limits, bias.numpy()], dtype=np.float32)
            return Lanes(_tensor(_convolved(unit, inputs, weight.numpy(), ending)), len(weight), x.images)
        y = _convolved(unit, inputs, weight.numpy())
        out, added = _like(y), y[:0] if residual is None else _array(residual.values)
        norm.finish(
            out, y, added, np.ones(len(bias), np.float32), bias.numpy(), unit.relu, unit.ceiling, x.images
        )
        return Lanes(_tensor(out), len(weight), x.images)

    def shrink(self, x: Lanes, side: int) -> Lanes:
        return x.with_planes(TorchKernels().shrink(x.planes(), side))

    def max_pool(self, x: Lanes) -> Lanes:
        return x.with_planes(TorchKernels().max_pool(x.planes()))

    def average(self, x: Lanes) -> Tensor:
        means: Tensor = (x.values.float().sum(dim=0) / len(x.values)).unflatten(2, (LANES, -1))
        return means.transpose(1, 2).flatten(2).flatten(0, 1)[: x.images, : x.channels]


class _Unit(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, scale: Tensor, shift: Tensor, rest: Any
    ) -> Tensor:
        unit, (_, _, running, momentum, eps), images = rest
        inputs, weights = _array(x), weight.numpy()
        y = _convolved(unit, inputs, weights)
        out, added = _like(y), y[:0] if residual is None else _array(residual)
        batch_norm = scale.numpy(), shift.numpy(), running.numpy(), momentum, eps
        moments = norm.normalise(out, y, added, *batch_norm, unit.relu, unit.ceiling, images)
        ctx.saved = unit, images, inputs, weights, y, y[:0] if residual is None else out, moments
        return _tensor(out)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        unit, images, x, weight, y, gate, moments = ctx.saved
        del ctx.saved  # the graph outlives its backward pass, and these are most of a step's memory
        wants_x, wants_residual = ctx.needs_input_grad[:2]
        side = math.isqrt(len(x))
        # Overwriting is safe: whatever reads a unit's output hands back a new tensor, or an expanded one.
        to_residual, to_y = _array(gradient.contiguous()), y
        to_scale, to_shift = norm.gradients(to_residual, to_y, gate, moments, unit.relu, unit.ceiling, images)
        to_weight, to_x = convolution.weight_gradient(unit, to_y, x, weight, side), None
        if wants_x:
            convolution.input_gradient(to_x := _like(x), unit, to_y, weight, side)
        found = to_x, to_residual if wants_residual else None, to_weight, to_scale, to_shift, None
        return tuple(None if array is None else _tensor(array) for array in found)


def _convolved(unit: Unit, x: np.ndarray, weight: np.ndarray, ending: np.ndarray = NO_ENDING) -> np.ndarray:
    y = empty((unit.side**2, x.shape[1], -(-len(weight) * x.itemsize // 4), LANES)).view(x.dtype)
    convolution.convolve(y, unit, x, weight, math.isqrt(len(x)), ending)
    return y


def _like(array: np.ndarray) -> np.ndarray:
    return empty((*array.shape[:3], LANES)).view(array.dtype)


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _tensor(array: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor
