"""A description of one sub-model's layers.

Every channel axis belongs to a named group, and axes of one group are always cut alike. That keeps
residual sums aligned under any choice of channels, and lets slicing work without parsing names.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from drod._utils.seeds import generator
from drod.nn.shape import Cost
from drod.nn.tensors import Tensors

# The two groups that are never cut.
IMAGE = "image"
CLASSES = "classes"


@dataclass(frozen=True)
class Unit:
    """A convolution, a BatchNorm, and usually a ReLU. Its tensors are NAME.weight, .scale and .shift."""

    name: str
    inputs: str
    outputs: str
    kernel: int
    stride: int
    side: int
    """Height and width of the output."""
    relu: bool = True


@dataclass(frozen=True)
class Block:
    branch: tuple[Unit, ...]
    projection: Unit | None


@dataclass(frozen=True)
class Exit:
    """Optional units, average pooling, and a linear layer whose tensors are NAME.weight and .bias."""

    name: str
    depth: int
    units: tuple[Unit, ...]
    inputs: str


@dataclass(frozen=True)
class Wiring:
    stem: Unit
    max_pool: bool
    blocks: tuple[Block, ...]
    exits: tuple[Exit, ...]

    @cached_property
    def units(self) -> tuple[Unit, ...]:
        in_blocks = [unit for block in self.blocks for unit in (*block.branch, block.projection) if unit]
        return (self.stem, *in_blocks, *(unit for head in self.exits for unit in head.units))


@dataclass(frozen=True)
class Layout:
    wiring: Wiring
    widths: Mapping[str, int]
    """Channels in each group."""

    @cached_property
    def axes(self) -> dict[str, tuple[str, ...]]:
        """The group of each leading axis of each parameter."""
        axes: dict[str, tuple[str, ...]] = {}
        for unit in self.wiring.units:
            axes[f"{unit.name}.weight"] = (unit.outputs, unit.inputs)
            axes[f"{unit.name}.scale"] = axes[f"{unit.name}.shift"] = (unit.outputs,)
        for head in self.wiring.exits:
            axes[f"{head.name}.weight"] = (CLASSES, head.inputs)
            axes[f"{head.name}.bias"] = (CLASSES,)
        return axes

    @cached_property
    def sizes(self) -> dict[str, tuple[int, ...]]:
        sizes = {name: tuple(self.widths[group] for group in groups) for name, groups in self.axes.items()}
        for unit in self.wiring.units:
            sizes[f"{unit.name}.weight"] += (unit.kernel, unit.kernel)
        return sizes

    @cached_property
    def prunable(self) -> tuple[str, ...]:
        """The parameters of convolutions and classifiers: all but BatchNorm's."""
        return tuple(name for name, groups in self.axes.items() if len(groups) == 2 or CLASSES in groups)

    def cost(self) -> Cost:
        macs = params = 0
        for unit in self.wiring.units:
            filters = self.widths[unit.outputs] * self.widths[unit.inputs] * unit.kernel**2
            macs += filters * unit.side**2
            params += filters + 2 * self.widths[unit.outputs]
        for head in self.wiring.exits:
            macs += self.widths[CLASSES] * self.widths[head.inputs]
            params += self.widths[CLASSES] * (self.widths[head.inputs] + 1)
        return Cost(macs, params)

    def activations(self) -> int:
        """Values that the convolutions put out for one image."""
        return sum(self.widths[unit.outputs] * unit.side**2 for unit in self.wiring.units)

    def initial_weights(self, seed: int) -> Tensors:
        """PyTorch's default initialisation. Each tensor has its own draws, so that methods pair by seed."""

        def uniform(name: str, layer: str) -> Tensors:
            bound = math.prod(self.sizes[f"{layer}.weight"][1:]) ** -0.5
            draws = generator(seed, f"weights/{name}").random(self.sizes[name], dtype="float32")
            return {name: torch.from_numpy(draws).mul_(2 * bound).sub_(bound)}

        weights: Tensors = {}
        for unit in self.wiring.units:
            weights |= uniform(f"{unit.name}.weight", unit.name)
            weights[f"{unit.name}.scale"] = torch.ones(self.widths[unit.outputs])
            weights[f"{unit.name}.shift"] = torch.zeros(self.widths[unit.outputs])
        for head in self.wiring.exits:
            weights |= uniform(f"{head.name}.weight", head.name) | uniform(f"{head.name}.bias", head.name)
        return weights

    def initial_statistics(self) -> Tensors:
        """Each unit's running mean and variance, [2, channels]."""
        start = torch.tensor([[0.0], [1.0]])
        return {unit.name: start.repeat(1, self.widths[unit.outputs]) for unit in self.wiring.units}
