"""Rescales a trained network's weights, so that plain SGD can train them all with one learning rate.

BatchNorm and ReLU make some sizes irrelevant to what a network computes, but not to how it learns. A step
turns a filter by the rate over its squared length, and moves a classifier's logits by the rate times the
features' squared length. Weights from an adaptive optimiser can have filters twenty times as long as fresh
ones, and faint features. Both would stand nearly still, and the smaller tiers would never recover.
"""

import torch

from drod._utils.seeds import generator
from drod.nn.backbones.convolutional import conv_wiring
from drod.nn.engine import TorchKernels
from drod.nn.layers import NORM_EPS
from drod.nn.model import TierModel, training_pass

# Both were chosen on validation images.
_LONGEST_FILTER = 1.5
_FEATURE_LENGTH = 16.0

_PROBE_SIZE = (16, 3, 64, 64)


def with_usual_features(model: TierModel) -> TierModel:
    """A ResNet that computes the same features as `model`, up to one positive factor."""
    return _with_features_times(model, _FEATURE_LENGTH / _feature_length(model))


@torch.no_grad()
def _feature_length(model: TierModel) -> float:
    """Measured on noise. Under a batch's own statistics, that is near the length for any images."""
    layout, head = model.layout, model.layout.wiring.exits[-1]
    width = layout.widths[head.inputs]
    weights = model.weights | {
        f"{head.name}.weight": torch.eye(width),
        f"{head.name}.bias": torch.zeros(width),
    }
    noise = torch.from_numpy(generator(0, "feature length").standard_normal(_PROBE_SIZE, dtype="float32"))
    (features,) = training_pass(layout, weights, layout.initial_statistics(), noise, TorchKernels())
    # Rounded, so that the order of a machine's sums does not reach the weights.
    return float(f"{float(features.norm(dim=1).mean()):.2g}") or _FEATURE_LENGTH


def _with_features_times(model: TierModel, factor: float) -> TierModel:
    last, weights = model.layout.wiring.exits[-1].inputs, dict(model.weights)
    for unit in conv_wiring(model.layout).units:
        if unit.outputs == last:
            weights |= {name: factor * weights[name] for name in (f"{unit.name}.scale", f"{unit.name}.shift")}
        if unit.inputs == last:
            weights[f"{unit.name}.weight"] = weights[f"{unit.name}.weight"] / factor
    return TierModel(model.layout, weights, model.statistics)


def with_shorter_filters(model: TierModel) -> TierModel:
    """It computes the same function as `model`."""
    weights, statistics = dict(model.weights), {}
    for name, (mean, variance) in model.statistics.items():
        filters = weights[f"{name}.weight"]
        factor = (_LONGEST_FILTER / filters.flatten(1).norm(dim=1)).clamp(max=1)
        weights[f"{name}.weight"] = filters * factor[:, None, None, None]
        statistics[name] = torch.stack([factor * mean, factor.square() * variance])
        # BatchNorm's epsilon does not shrink with the variance, so the scale makes up for it.
        ratio = (variance + NORM_EPS / factor.square()) / (variance + NORM_EPS)
        weights[f"{name}.scale"] = weights[f"{name}.scale"] * ratio.sqrt()
    return TierModel(model.layout, weights, statistics)
