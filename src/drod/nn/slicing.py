"""Cutting a client's slice out of the global weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from drod.nn.backbones import Layout
from drod.nn.tensors import Tensors


@dataclass(frozen=True)
class Selection:
    """Which global weights make up one sub-model."""

    layout: Layout
    channels: Mapping[str, Tensor] = field(default_factory=dict)
    """The global channels of a group, in the sub-model's order. A group that is left out takes a prefix."""
    threshold: float = 0.0
    """Prunable weights of a smaller magnitude are left out too."""

    def index(self, name: str) -> tuple[Any, ...]:
        """Where the sub-model's tensor `name` lies in the global one."""
        channels, widths = self.channels, self.layout.widths
        index: list[Any] = [
            channels.get(group, slice(widths[group])) if group else slice(None)
            for group in self.layout.axes[name]
        ]
        if (
            channels
            and len(listed := [axis for axis, part in enumerate(index) if isinstance(part, Tensor)]) > 1
        ):
            # As `numpy.ix_`: PyTorch would pair the lists up, and move their axes past a slice between them.
            for axis in range(listed[0], listed[-1] + 1):
                if axis not in listed:
                    index[axis] = torch.arange(self.layout.sizes[name][axis], device=index[listed[0]].device)
                index[axis] = index[axis][(..., *[None] * (listed[-1] - axis))]
        return tuple(index)

    def take(self, tensors: Mapping[str, Tensor]) -> Tensors:
        """Slice anything that is shaped like the global weights. Prefixes come back as views."""
        return {name: tensors[name][self.index(name)] for name in self.layout.axes}

    def extract(self, weights: Mapping[str, Tensor]) -> Tensors:
        """The sub-model's dense weights."""
        dense = self.take(weights)
        return dense | {name: dense[name] * mask for name, mask in self.masks(dense).items()}

    def masks(self, dense: Mapping[str, Tensor]) -> Tensors:
        """Which of the sub-model's weights reach the threshold. Empty when there is none."""
        prunable = self.layout.prunable if self.threshold else ()
        return {name: dense[name].abs() >= self.threshold for name in prunable}
