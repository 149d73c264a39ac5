"""A backbone: 2×2 patches, then four residual blocks of a 3×3 and a 1×1 convolution.

drod run --set 'plugins=["examples/patch_net.py"]' --set model.backbone=patch_net
"""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from drod.methods import CLASSES, Backbone, Cost, Exit, Layout, Parameter, Shape, Wiring, register


@register("patch_net")
class PatchNet(Backbone):
    stages = (0, 0, 0, 0)  # four blocks on one stream

    @property
    def full(self) -> Shape:
        return Shape(stream=(2 * self.width,), hidden=(2 * self.width,) * 4, exits=(4,))

    def layout(self, shape: Shape) -> Layout:
        widths = {CLASSES: self.classes, "stream": shape.stream[0]}
        widths |= {f"hidden{block}": width for block, width in enumerate(shape.hidden)}
        return Layout(PatchWiring(shape, pixels=(self.image_size // 2) ** 2), widths)


class PatchWiring(Wiring):
    def __init__(self, shape: Shape, pixels: int) -> None:
        self.pixels = pixels
        self.blocks = [block for block, width in enumerate(shape.hidden) if width]  # 0 drops a branch
        self.exits = [Exit(f"exit{depth}", depth, "stream") for depth in shape.exits]
        self.batch_norms = {f"block{block}.norm": f"hidden{block}" for block in self.blocks}
        self.batch_norms |= {f"{head.name}.norm": "stream" for head in self.exits}

        self.parameters = {"stem.weight": Parameter(("stream", 3, 2, 2), "weight")}
        for block in self.blocks:
            hidden = f"hidden{block}"
            self.parameters[f"block{block}.up.weight"] = Parameter((hidden, "stream", 3, 3), "weight")
            self.parameters[f"block{block}.down.weight"] = Parameter(("stream", hidden, 1, 1), "weight")
        for name, group in self.batch_norms.items():
            self.parameters[f"{name}.scale"] = Parameter((group,), "scale")
            self.parameters[f"{name}.shift"] = Parameter((group,), "shift")
        for head in self.exits:
            self.parameters[f"{head.name}.weight"] = Parameter((CLASSES, "stream"), "weight")
            self.parameters[f"{head.name}.bias"] = Parameter((CLASSES,), "bias")

    def cost(self, widths: dict[str, int]) -> Cost:
        macs = params = 0
        for axes, role, _ in self.parameters.values():
            count = math.prod(widths.get(axis, axis) for axis in axes)
            params += count
            if role == "weight":  # a classifier runs once, and a convolution at each pixel
                macs += count if CLASSES in axes else count * self.pixels
        return Cost(macs, params)

    def activations(self, widths: dict[str, int]) -> int:
        return self.pixels * sum(widths["stream"] + widths[f"hidden{block}"] for block in self.blocks)

    def features(
        self, weights: dict[str, Tensor], images: Tensor, kernels: Any, train: Any, all_exits: bool
    ) -> list[Tensor]:
        def normed(name: str, x: Tensor) -> Tensor:
            return F.relu(self.batch_norm(f"{name}.norm", x, weights, train))

        wanted = {head.depth: head for head in (self.exits if all_exits else self.exits[-1:])}
        stream, found = F.conv2d(images, weights["stem.weight"], stride=2), []
        for block in range(self.exits[-1].depth):
            if block in self.blocks:
                name = f"block{block}"
                hidden = normed(name, F.conv2d(stream, weights[f"{name}.up.weight"], padding=1))
                stream = stream + F.conv2d(hidden, weights[f"{name}.down.weight"])
            if head := wanted.get(block + 1):
                found.append(normed(head.name, stream).mean(dim=(2, 3)))
        return found
