"""Cutting a client's slice out of the global weights, and the one merge that puts slices back."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from drod.backbones import Layout
from drod.tensors import Tensors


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
        groups = self.layout.axes[name]
        index = [self.channels.get(group, slice(self.layout.widths[group])) for group in groups]
        if len(index) == 2 and isinstance(index[0], Tensor) and isinstance(index[1], Tensor):
            index[0] = index[0][:, None]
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


@dataclass(frozen=True)
class Update:
    """What one client returns for the merge."""

    tensors: Mapping[str, Tensor]
    weight: float
    selection: Selection | None = None
    """Where `tensors` belong; None if they have the global sizes already."""
    masks: Mapping[str, Tensor] = field(default_factory=dict)
    """For a tensor named here, only the entries that are true count as held."""

    def index(self, name: str) -> tuple[Any, ...]:
        return self.selection.index(name) if self.selection else (...,)


class Merge:
    """Each coordinate's weighted mean over the updates that hold it. Any other keeps its old value.

    Updates are folded in one at a time, so memory does not grow with their number. Averaging changes
    instead of values leaves a weight that no client moved exactly as it was.
    """

    def __init__(self, old: Mapping[str, Tensor]) -> None:
        self._old = old
        self._changes: Tensors = {}
        self._totals: Tensors = {}

    def add(self, update: Update) -> None:
        for name, tensor in update.tensors.items():
            old, index = self._old[name], update.index(name)
            if name not in self._changes:
                self._changes[name], self._totals[name] = torch.zeros_like(old), torch.zeros_like(old)
            weight = update.weight * update.masks[name] if name in update.masks else update.weight
            _add_at(self._changes[name], index, (tensor - old[index]).mul_(weight))
            _add_at(self._totals[name], index, weight)

    def held(self, name: str) -> Tensor:
        """Which entries of a tensor some update has held."""
        return (self._totals[name] if name in self._totals else torch.zeros_like(self._old[name])) > 0

    def result(self) -> Tensors:
        tiny = torch.finfo(torch.float32).tiny  # where nothing was added, this makes 0 / 0 come to 0
        return dict(self._old) | {
            name: self._old[name].addcdiv(change, self._totals[name].clamp(min=tiny))
            for name, change in self._changes.items()
        }


def merge(old: Mapping[str, Tensor], updates: Iterable[Update]) -> Tensors:
    """The `Merge` of all `updates`."""
    merged = Merge(old)
    for update in updates:
        merged.add(update)
    return merged.result()


def _add_at(total: Tensor, index: tuple[Any, ...], amount: Tensor | float) -> None:
    if any(isinstance(part, Tensor) for part in index):
        total[index] += amount
    else:
        total[index].add_(amount)
