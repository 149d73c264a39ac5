"""A client's working copy of its slice, and the smaller tiers as views of it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from drod.backbones import NORM_EPS, Layout, Unit, forward
from drod.engine import Kernels, Norm
from drod.tensors import Tensors, corner

NORM_MOMENTUM = 0.1


def training_pass(
    layout: Layout,
    weights: Mapping[str, Tensor],
    statistics: Mapping[str, Tensor],
    images: Tensor,
    kernels: Kernels,
    momentum: float = NORM_MOMENTUM,
    eps: float = NORM_EPS,
    all_exits: bool = False,
) -> list[Tensor]:
    """Logits under the batch's own statistics, which move `statistics` by `momentum`."""

    def run(unit: Unit, x: Tensor, residual: Tensor | None) -> Tensor:
        name = unit.name
        norm = Norm(weights[f"{name}.scale"], weights[f"{name}.shift"], statistics[name], momentum, eps)
        return kernels.train(unit, x, residual, weights[f"{name}.weight"], norm)

    # BatchNorm needs two values per channel, and the last feature map can be a single pixel.
    batch = torch.cat([images, images]) if len(images) == 1 else images
    outputs = forward(layout.wiring, run, weights, kernels.activations(batch), all_exits)
    return [logits[: len(images)] for logits in outputs]


class TierViews:
    """Tensors shaped like a client's weights, cut to each smaller tier on first use. Nothing is copied."""

    def __init__(self, tensors: Tensors, layouts: tuple[Layout, ...], trainable: bool = False) -> None:
        self.whole = tensors
        self._layouts, self._trainable = layouts, trainable
        self._views: dict[int, Tensors] = {}

    def __getitem__(self, tier: int) -> Tensors:
        if tier not in self._views:
            # A detached view is a leaf of its own, so its gradient has its size and not the whole tensor's.
            self._views[tier] = {
                name: corner(self.whole[name], size).detach().requires_grad_(self._trainable)
                for name, size in self._layouts[tier].sizes.items()
            }
        return self._views[tier]
