"""Sorts a trained ResNet's channels, so that every prefix keeps those that a narrow network needs most.

A channel's importance is how often it fires. Trained ResNets have many rare detectors, with large weights
and shifts far below zero. Cut off from most of their inputs, these stay silent or fire at random, and a
prefix that is chosen by weight magnitude ends up worse than a random network. Only BatchNorm's tensors are
read, since the server has no images.
"""

import torch

from drod.nn.backbones.resnet import resnet_wiring
from drod.nn.layers import NORM_EPS
from drod.nn.model import TierModel
from drod.nn.slicing import Selection
from drod.nn.tensors import Tensors

# A channel that varies less than this has decayed to a constant, whichever side of zero it is on.
_CONSTANT_VARIANCE = 0.01


def reordered(model: TierModel) -> TierModel:
    """`model` with each group's channels sorted by importance. It computes the same function."""
    orders = {
        group: score.argsort(descending=True, stable=True) for group, score in importance(model).items()
    }
    selection, units = Selection(model.layout, orders), resnet_wiring(model.layout).units
    return TierModel(
        model.layout,
        {name: weight[selection.index(name)] for name, weight in model.weights.items()},
        {unit.name: model.statistics[unit.name][:, orders[unit.outputs]] for unit in units},
    )


def importance(model: TierModel) -> Tensors:
    """For each group, by how many standard deviations each channel's mean lies above the ReLU's threshold.

    A residual stream is taken as the sum of the units that write it, and those as independent.
    """
    means: Tensors = {}
    variances: Tensors = {}
    for unit in resnet_wiring(model.layout).units:
        scale, shift = (model.weights[f"{unit.name}.{part}"] for part in ("scale", "shift"))
        incoming = model.statistics[unit.name][1]
        variance = scale.square() * incoming / (incoming + NORM_EPS)
        means[unit.outputs] = means.get(unit.outputs, 0) + shift
        variances[unit.outputs] = variances.get(unit.outputs, 0) + variance
    return {
        group: torch.where(variance > _CONSTANT_VARIANCE, means[group] / variance.sqrt(), -torch.inf)
        for group, variance in variances.items()
    }
