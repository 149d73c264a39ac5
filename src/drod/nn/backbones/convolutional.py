"""The layers of a residual network that is made of convolutions with BatchNorm, which the kernels run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from drod.nn.backbones.base import CLASSES, Exit, Layout, Parameter, Wiring
from drod.nn.layers import NORM_EPS, TrainMode, Unit
from drod.nn.shape import Cost
from drod.nn.tensors import Tensors

if TYPE_CHECKING:
    from torch import Tensor

    from drod.nn.engine.kernels import AnyKernels

IMAGE = "image"
"""The group of the three colour channels."""


@dataclass(frozen=True)
class Block:
    branch: tuple[Unit, ...]
    projection: Unit | None = None
    shortcut: bool = True
    """Whether the block's input, after any projection, is added to its branch."""


@dataclass(frozen=True)
class PooledExit(Exit):
    units: tuple[Unit, ...]
    """Convolutions before the average pooling."""


class ConvWiring(Wiring):
    exits: tuple[PooledExit, ...]

    def __init__(
        self,
        stem: Sequence[Unit],
        blocks: list[Block],
        exits: list[PooledExit],
        max_pool: bool = False,
        image_side: int = 0,
    ) -> None:
        """With an `image_side`, images are shrunk to that side before the stem."""
        self.image_side = image_side
        self.stem, self.stem_units, self.max_pool = stem[0], tuple(stem), max_pool
        self.blocks, self.exits = tuple(blocks), tuple(exits)
        in_blocks = [unit for block in blocks for unit in (*block.branch, block.projection) if unit]
        self.units = (*stem, *in_blocks, *(unit for head in exits for unit in head.units))
        self.batch_norms = {unit.name: unit.outputs for unit in self.units}
        self.parameters = {}
        for unit in self.units:
            filters = (unit.outputs, 1 if unit.depthwise else unit.inputs, unit.kernel, unit.kernel)
            self.parameters[f"{unit.name}.weight"] = Parameter(filters, "weight")
            self.parameters[f"{unit.name}.scale"] = Parameter((unit.outputs,), "scale")
            self.parameters[f"{unit.name}.shift"] = Parameter((unit.outputs,), "shift")
        for head in exits:
            self.parameters[f"{head.name}.weight"] = Parameter((CLASSES, head.inputs), "weight")
            self.parameters[f"{head.name}.bias"] = Parameter((CLASSES,), "bias")

    def cost(self, widths: Mapping[str, int]) -> Cost:
        macs = params = 0
        for unit in self.units:
            filters = widths[unit.outputs] * (1 if unit.depthwise else widths[unit.inputs]) * unit.kernel**2
            macs += filters * unit.side**2
            params += filters + 2 * widths[unit.outputs]
        for head in self.exits:
            macs += widths[CLASSES] * widths[head.inputs]
            params += widths[CLASSES] * (widths[head.inputs] + 1)
        return Cost(macs, params)

    def activations(self, widths: Mapping[str, int]) -> int:
        return sum(widths[unit.outputs] * unit.side**2 for unit in self.units)

    def features(
        self,
        weights: Tensors,
        images: "Tensor",
        kernels: "AnyKernels",
        train: TrainMode | None,
        all_exits: bool,
    ) -> list["Tensor"]:
        def run(unit: Unit, x: Any, residual: Any = None) -> Any:
            return kernels.run(unit, x, residual, weights, train)

        wanted = {head.depth: head for head in (self.exits if all_exits else self.exits[-1:])}
        stream = kernels.activations(images)
        if self.image_side:
            stream = kernels.shrink(stream, self.image_side)
        for unit in self.stem_units:
            stream = run(unit, stream)
        if self.max_pool:
            stream = kernels.max_pool(stream)

        pooled = []
        for depth, block in enumerate(self.blocks, start=1):
            shortcut = run(block.projection, stream) if block.projection else stream
            for unit in block.branch[:-1]:
                stream = run(unit, stream)
            added = shortcut if block.shortcut else None
            stream = run(block.branch[-1], stream, added) if block.branch else shortcut
            if head := wanted.get(depth):
                features = stream
                for unit in head.units:
                    features = run(unit, features)
                pooled.append(kernels.average(features))
        return pooled

    def fold(self, weights: Tensors, statistics: Tensors) -> Tensors:
        """Each unit and each classifier as a NAME.weight and a NAME.bias."""
        folded = {
            name: weights[name] for name, one in self.parameters.items() if one.role in ("weight", "bias")
        }
        for name, (mean, variance) in statistics.items():
            gain = weights[f"{name}.scale"] * (variance + NORM_EPS).rsqrt()
            folded[f"{name}.weight"] = folded[f"{name}.weight"] * gain[:, None, None, None]
            folded[f"{name}.bias"] = weights[f"{name}.shift"] - gain * mean
        return folded


def conv_wiring(layout: Layout) -> ConvWiring:
    """For the code that prepares pretrained networks, which are all convolutional."""
    assert isinstance(layout.wiring, ConvWiring)
    return layout.wiring


def exit_units(depth: int, group: str, side: int, convs: int) -> tuple[Unit, ...]:
    """An early exit's 3×3 convolutions. Each puts out a group of its own name."""
    units = []
    for index in range(1, convs + 1):
        name = f"exit{depth}.conv{index}"
        units.append(Unit(name, group, name, 3, 1, side))
        group = name
    return tuple(units)


def strided(side: int, stride: int) -> int:
    return -(-side // stride)
