"""Runs a sub-model of any backbone on normalised images [N, 3, H, W], giving logits [N, classes]."""

import torch
from torch import Tensor

from drod.nn.backbones import Layout
from drod.nn.engine.kernels import AnyKernels
from drod.nn.layers import NORM_EPS, NORM_MOMENTUM, TrainMode
from drod.nn.tensors import Tensors


def training_pass(
    layout: Layout,
    weights: Tensors,
    statistics: Tensors,
    images: Tensor,
    kernels: AnyKernels,
    momentum: float = NORM_MOMENTUM,
    eps: float = NORM_EPS,
    all_exits: bool = False,
) -> list[Tensor]:
    """The logits of the last exit or of each, in training mode. It updates `statistics` in place."""
    forward, train = layout.wiring.forward, TrainMode(statistics, momentum, eps)
    if len(images) > 1:
        return forward(weights, images, kernels, train, all_exits)
    # BatchNorm needs two values per channel, and the last feature map can be a single pixel.
    return [logits[:1] for logits in forward(weights, torch.cat([images, images]), kernels, train, all_exits)]


def inference_pass(layout: Layout, folded: Tensors, images: Tensor, kernels: AnyKernels) -> Tensor:
    """The logits of the last exit, in evaluation mode. `folded` comes from `TierModel.folded`."""
    return layout.wiring.forward(folded, images, kernels, None, all_exits=False)[-1]
