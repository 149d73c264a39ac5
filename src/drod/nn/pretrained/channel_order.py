"""Sorts a trained network's channels, so that every prefix keeps those that a narrow network needs most.

The server has no images, so its first order is a guess from BatchNorm's tensors. That decides which channels
the largest tier holds. The clients' `survey` then sorts those.
"""

import torch

from drod.nn.backbones.convolutional import conv_wiring
from drod.nn.layers import NORM_EPS, Unit
from drod.nn.model import TierModel
from drod.nn.pretrained.survey import mixes_channels, no_use, passed_on
from drod.nn.slicing import Selection
from drod.nn.tensors import Tensors

# A channel that varies less than this has decayed to a constant, whichever side of zero it is on.
_CONSTANT_VARIANCE = 0.01
_QUANTILES = 64


def sorted_by(model: TierModel, scores: Tensors) -> TierModel:
    """`model` with each group's channels in falling order of `scores`. It computes the same function."""
    orders = {group: score.argsort(descending=True, stable=True) for group, score in scores.items()}
    selection = Selection(model.layout, orders)
    return TierModel(
        model.layout,
        {name: weight[selection.index(name)].contiguous() for name, weight in model.weights.items()},
        {
            name: model.statistics[name][:, orders[group]]
            for name, group in model.layout.wiring.batch_norms.items()
        },
    )


def firing(model: TierModel) -> Tensors:
    """For each group, by how many standard deviations each channel's mean lies above the ReLU's threshold.

    Trained ResNets have many rare detectors, with large weights and shifts far below zero. Cut off from most
    of their inputs, these stay silent or fire at random, and a prefix that is chosen by weight magnitude ends
    up worse than a random network. A stream is taken as the sum of independent writers.
    """
    means: Tensors = {}
    variances: Tensors = {}
    for unit in conv_wiring(model.layout).units:
        means[unit.outputs] = means.get(unit.outputs, 0) + model.weights[f"{unit.name}.shift"]
        variances[unit.outputs] = variances.get(unit.outputs, 0) + _normalised_variance(model, unit)
    return {
        group: torch.where(variance > _CONSTANT_VARIANCE, means[group] / variance.sqrt(), -torch.inf)
        for group, variance in variances.items()
    }


def expected_use(model: TierModel) -> Tensors:
    """The `use` of a survey, for a network with linear streams, if each BatchNorm's output were Gaussian."""
    normal = torch.special.ndtri((torch.arange(_QUANTILES) + 0.5) / _QUANTILES)[:, None]
    use = no_use(model.layout)
    variances: Tensors = {}
    for unit in conv_wiring(model.layout).units:
        if mixes_channels(unit):
            use[unit.inputs] += passed_on(unit, variances[unit.inputs], model)
        variance = _normalised_variance(model, unit)
        if unit.relu:
            values = model.weights[f"{unit.name}.shift"] + variance.sqrt() * normal
            variances[unit.outputs] = values.clamp(0, unit.ceiling).var(dim=0)
        else:
            variances[unit.outputs] = variances.get(unit.outputs, 0) + variance
    features = model.layout.wiring.exits[-1].inputs
    return use | {features: variances[features]}


def _normalised_variance(model: TierModel, unit: Unit) -> torch.Tensor:
    incoming = model.statistics[unit.name][1]
    return model.weights[f"{unit.name}.scale"].square() * incoming / (incoming + NORM_EPS)
