"""Sorts a trained network's channels by importance, so that every prefix keeps the ones that matter most.

Only weights and BatchNorm statistics are read, since the server has no images.
"""

import math

import torch
from torch import Tensor

from drod.backbones import Unit
from drod.backbones.layout import IMAGE
from drod.engine import NORM_EPS
from drod.model import TierModel
from drod.slicing import Selection
from drod.tensors import Tensors

_TINY = 1e-30


def reordered(model: TierModel) -> TierModel:
    """The same function: every axis of a group is permuted alike."""
    orders = {
        group: score.argsort(descending=True, stable=True) for group, score in importance(model).items()
    }
    selection = Selection(model.layout, orders)
    return TierModel(
        model.layout,
        {name: weight[selection.index(name)] for name, weight in model.weights.items()},
        {
            unit.name: model.statistics[unit.name][:, orders[unit.outputs]]
            for unit in model.layout.wiring.units
        },
    )


def importance(model: TierModel) -> Tensors:
    """For each group, the share of the following units' variance that each channel supplies, summed.

    Channels are taken as independent. A residual stream's variance is the sum over the units that write it.
    """
    units = model.layout.wiring.units
    variances: Tensors = {}
    for unit in units:
        variances[unit.outputs] = variances.get(unit.outputs, 0) + _output_variance(model, unit)
    scores = {group: torch.zeros_like(variance) for group, variance in variances.items()}
    for unit in units:
        if unit.inputs != IMAGE:
            weight = model.weights[f"{unit.name}.weight"].double() * _gain(model, unit)[:, None, None, None]
            supplied = variances[unit.inputs] * weight.square().sum(dim=(0, 2, 3))
            scores[unit.inputs] += supplied / supplied.sum().clamp(min=_TINY)
    # The new classifier will read the last stream, and has no preference yet.
    last = model.layout.wiring.exits[-1].inputs
    scores[last] += variances[last] / variances[last].sum().clamp(min=_TINY)
    return scores


def rectified_variance(mean: Tensor, deviation: Tensor) -> Tensor:
    """The variance of max(x, 0) for a normal x."""
    ratio = mean / deviation.clamp(min=_TINY)
    active, density = torch.special.ndtr(ratio), torch.exp(-ratio.square() / 2) / math.sqrt(2 * math.pi)
    first = mean * active + deviation * density
    second = (mean.square() + deviation.square()) * active + mean * deviation * density
    return (second - first.square()).clamp(min=0)


def _gain(model: TierModel, unit: Unit) -> Tensor:
    return model.weights[f"{unit.name}.scale"].double() * (model.statistics[unit.name][1] + NORM_EPS).rsqrt()


def _output_variance(model: TierModel, unit: Unit) -> Tensor:
    # Not simply the scale: a filter that has decayed to nothing stays silent whatever its scale.
    deviation = _gain(model, unit).abs() * model.statistics[unit.name][1].sqrt()
    in_a_sum = any(unit in (block.projection, *block.branch[-1:]) for block in model.layout.wiring.blocks)
    if in_a_sum:  # its ReLU acts on the sum, so its own shift says little about how often it is heard
        return deviation.square()
    return rectified_variance(model.weights[f"{unit.name}.shift"].double(), deviation)
