"""The one forward pass. Training, evaluation and export differ only in how they run a unit."""

from collections.abc import Callable, Mapping

import torch.nn.functional as F
from torch import Tensor

from drod.backbones.layout import Unit, Wiring

NORM_EPS = 1e-5

RunUnit = Callable[[Unit, Tensor, Tensor | None], Tensor]
"""Takes a unit, its input, and a residual to add before the ReLU."""


def forward(
    wiring: Wiring, run: RunUnit, weights: Mapping[str, Tensor], images: Tensor, all_exits: bool = False
) -> list[Tensor]:
    """Normalised images [N, 3, H, W] to float32 logits [N, classes], at the last exit or at each."""
    wanted = {head.depth: head for head in (wiring.exits if all_exits else wiring.exits[-1:])}
    stream = run(wiring.stem, images, None)
    if wiring.max_pool:
        stream = F.max_pool2d(stream, kernel_size=3, stride=2, padding=1)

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
            pooled = features.float().mean(dim=(2, 3))
            logits.append(F.linear(pooled, weights[f"{head.name}.weight"], weights[f"{head.name}.bias"]))
    return logits
