"""The one forward pass. Training, evaluation and export differ only in how they run a unit."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from drod.nn.backbones import Layout, Unit
from drod.nn.engine.kernels import Activations, Kernels, Norm

NORM_EPS = 1e-5
NORM_MOMENTUM = 0.1


def training_pass(
    layout: Layout,
    weights: Mapping[str, Tensor],
    statistics: Mapping[str, Tensor],
    images: Tensor,
    kernels: Kernels[Activations],
    momentum: float = NORM_MOMENTUM,
    eps: float = NORM_EPS,
    all_exits: bool = False,
) -> list[Tensor]:
    """Logits at the last exit or at each, under the batch's statistics, which move `statistics`."""

    def run(unit: Unit, x: Activations, residual: Activations | None) -> Activations:
        name = unit.name
        norm = Norm(weights[f"{name}.scale"], weights[f"{name}.shift"], statistics[name], momentum, eps)
        return kernels.train(unit, x, residual, weights[f"{name}.weight"], norm)

    if len(images) > 1:
        return _forward(layout, run, weights, images, kernels, all_exits)
    # BatchNorm needs two values per channel, and the last feature map can be a single pixel.
    return [
        logits[:1]
        for logits in _forward(layout, run, weights, torch.cat([images, images]), kernels, all_exits)
    ]


def inference_pass(
    layout: Layout, folded: Mapping[str, Tensor], images: Tensor, kernels: Kernels[Activations]
) -> Tensor:
    """Logits at the last exit. Each unit of `folded` has a NAME.weight and a NAME.bias, and no BatchNorm."""

    def run(unit: Unit, x: Activations, residual: Activations | None) -> Activations:
        return kernels.infer(unit, x, residual, folded[f"{unit.name}.weight"], folded[f"{unit.name}.bias"])

    return _forward(layout, run, folded, images, kernels, all_exits=False)[-1]


def _forward(
    layout: Layout,
    run: Callable[[Unit, Activations, Activations | None], Activations],
    weights: Mapping[str, Tensor],
    images: Tensor,
    kernels: Kernels[Activations],
    all_exits: bool,
) -> list[Tensor]:
    """Normalised images [N, 3, H, W] to logits [N, classes]. `run` adds a residual before its ReLU."""
    wiring = layout.wiring
    wanted = {head.depth: head for head in (wiring.exits if all_exits else wiring.exits[-1:])}
    stream = run(wiring.stem, kernels.activations(images), None)
    if wiring.max_pool:
        stream = kernels.max_pool(stream)

    logits = []
    for depth, block in enumerate(wiring.blocks, start=1):
        shortcut = run(block.projection, stream, None) if block.projection else stream
        for unit in block.branch[:-1]:
            stream = run(unit, stream, None)
        stream = run(block.branch[-1], stream, shortcut) if block.branch else shortcut

        if head := wanted.get(depth):
            features = stream
            for unit in head.units:
                features = run(unit, features, None)
            weight, bias = weights[f"{head.name}.weight"], weights[f"{head.name}.bias"]
            logits.append(F.linear(kernels.average(features), weight, bias))
    return logits
