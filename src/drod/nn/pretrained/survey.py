"""What a pretrained network's channels do on a client's images. The surveys of several clients are averaged.

A survey has two parts, each by name:

- `use/GROUP`, [channels]: a channel's share of the variance that it passes to each layer, summed.
- `moments/UNIT`, [2, channels]: the mean and the variance of what a BatchNorm puts out.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from drod.nn.backbones import Layout
from drod.nn.backbones.convolutional import IMAGE, conv_wiring
from drod.nn.engine import TorchKernels
from drod.nn.layers import NORM_EPS, Unit
from drod.nn.model import TierModel
from drod.nn.tensors import Tensors, prefixed

_TINY = 1e-12
_PIXELS = (0, 2, 3)


def no_use(layout: Layout) -> Tensors:
    return {unit.outputs: torch.zeros(layout.widths[unit.outputs]) for unit in conv_wiring(layout).units}


def empty_survey(layout: Layout) -> Tensors:
    moments = {name: torch.zeros_like(start) for name, start in layout.initial_statistics().items()}
    return prefixed("use", no_use(layout)) | prefixed("moments", moments)


@torch.no_grad()
def survey(model: TierModel, images: Tensor) -> Tensors:
    """Run `model` in evaluation mode on normalised `images` [N, 3, H, W]."""
    kernels = _Watching(memory_format=torch.channels_last)
    features = model.features(images, kernels)
    use = {group: zeros.to(images.device) for group, zeros in no_use(model.layout).items()}
    use[model.layout.wiring.exits[-1].inputs] += _shares(features.var(dim=0, correction=0))
    for unit, variance in kernels.input_variances.items():
        use[unit.inputs] += passed_on(unit, variance, model)
    moments = {name: start.to(images.device) for name, start in model.layout.initial_statistics().items()}
    return prefixed("use", use) | prefixed("moments", moments | kernels.moments)


def with_own_moments(model: TierModel, moments: Tensors) -> TierModel:
    """The same function as `model`, with the surveyed images' BatchNorm statistics.

    Training normalises by the batch's statistics. On photos of one kind those are far from the pretrained
    ones, which would change every layer's output and cost a MobileNet half of its accuracy. So each scale and
    shift becomes the deviation and the mean that the channel has on those photos.
    """
    weights = dict(model.weights)
    statistics = {}
    for name, (old_mean, old_variance) in model.statistics.items():
        mean, variance = moments[name]
        gain = weights[f"{name}.scale"] * (old_variance + NORM_EPS).rsqrt()
        divisor = gain.where(gain.abs() > _TINY, 1.0)  # with no gain, the output says nothing of the input
        new_mean = old_mean + (mean - weights[f"{name}.shift"]) / divisor
        new_variance = variance.clamp(min=0) / divisor.square()
        statistics[name] = torch.stack([new_mean, new_variance])
        weights[f"{name}.scale"] = gain * (new_variance + NORM_EPS).sqrt()
        weights[f"{name}.shift"] = mean
    return TierModel(model.layout, weights, statistics)


def passed_on(reader: Unit, variance: Tensor, model: TierModel) -> Tensor:
    """Each input's share of the variance of `reader`'s output, for independent inputs of that `variance`."""
    name = reader.name
    squared_gain = model.weights[f"{name}.scale"].square() / (model.statistics[name][1] + NORM_EPS)
    return _shares(variance * (squared_gain @ model.weights[f"{name}.weight"].square().sum(dim=(2, 3))))


def mixes_channels(unit: Unit) -> bool:
    """Whether `unit` reads a group that can be cut, and could do with fewer of its channels."""
    return not unit.depthwise and unit.inputs != IMAGE


def _shares(amounts: Tensor) -> Tensor:
    return amounts / amounts.sum().clamp(min=_TINY)


@dataclass(frozen=True, eq=False)
class _Watching(TorchKernels):
    input_variances: dict[Unit, Tensor] = field(default_factory=dict)
    moments: Tensors = field(default_factory=dict)

    def convolve(self, unit: Unit, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if mixes_channels(unit):
            self.input_variances[unit] = x.var(dim=_PIXELS, correction=0)
        normalised = super().convolve(unit, x, weight, bias)
        variance, mean = torch.var_mean(normalised, dim=_PIXELS, correction=0)
        self.moments[unit.name] = torch.stack([mean, variance])
        return normalised
