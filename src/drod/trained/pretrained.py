"""The global model that a run from pretrained weights begins with."""

from dataclasses import replace

import torch
from torch import Tensor

from drod._utils.display import Display
from drod.methods.server_rules.orthogonal import Orthogonal
from drod.nn.backbones import CLASSES
from drod.nn.model import GlobalModel, TierModel
from drod.nn.pretrained.source import fetch, fetch_config
from drod.nn.pretrained.timm_weights import load_backbone
from drod.nn.tensors import Tensors, corner
from drod.settings import Settings

# Pretrained weights need short steps, and their smaller tiers already read the larger ones' channels.
# Only the smallest tier's have lost so much context that they must learn almost afresh.
FINE_TUNING = {
    "train.lr": 0.025,
    "options.orthogonal.stretch": 3.5,
    "options.orthogonal.shared_stretch": 25,
    "train.one_way": False,
}
"""Chosen on validation images, for weights as `weight_scale` leaves them."""


def read_pretrained(settings: Settings, display: Display) -> TierModel:
    """The full network that `model.pretrained` names, without a classifier."""
    model = settings.model
    weights = fetch(model, display)
    config = fetch_config(model.pretrained, display)
    backbone = load_backbone(weights, config, model, settings.data.image_size)
    for key, value in _harsh_settings(settings).items():
        display.warn(f"{key}={value} may undo the pretrained weights. Try {str(FINE_TUNING[key]).lower()}.")
    return backbone


def _harsh_settings(settings: Settings) -> dict[str, str]:
    lengths = {"train.lr": settings.train.lr}
    if settings.method.server == "orthogonal":
        lengths["options.orthogonal.stretch"] = Orthogonal(**settings.options.get("orthogonal", {})).stretch
    harsh = {key: f"{length:g}" for key, length in lengths.items() if length > 2 * FINE_TUNING[key]}
    return harsh | ({"train.one_way": "true"} if settings.train.one_way else {})


def with_pretrained(model: GlobalModel, backbone: TierModel) -> GlobalModel:
    """Put a prefix of `backbone` into a fresh `model`."""
    # Random classifiers would send noise back through good features, so they start from 0.
    axes = model.ladder.layouts[0].axes
    heads = {name: torch.zeros_like(model.weights[name]) for name in axes if axes[name][0] == CLASSES}
    tiers = (replace(tier, statistics=_filled(tier.statistics, backbone.statistics)) for tier in model.tiers)
    return replace(model, weights=_filled(model.weights, backbone.weights) | heads, tiers=tuple(tiers))


def _filled(fresh: Tensors, trained: Tensors) -> Tensors:
    def prefix(name: str) -> Tensor:
        return corner(trained[name], fresh[name].shape).clone(memory_format=torch.contiguous_format)

    return {name: prefix(name) if name in trained else tensor for name, tensor in fresh.items()}
