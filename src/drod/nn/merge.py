"""The merge: each weight becomes its weighted mean over the clients that hold it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from drod.nn.slicing import Selection
from drod.nn.tensors import Tensors, corner


@dataclass(frozen=True)
class Update:
    """What one client returns for the merge."""

    tensors: Mapping[str, Tensor]
    weight: float
    selection: Selection | None = None
    """Where `tensors` belong; None if they have the global sizes already."""
    masks: Mapping[str, Tensor] = field(default_factory=dict)
    """For a tensor named here, only the entries that are true count as held. A fraction scales the weight."""

    def index(self, name: str) -> tuple[Any, ...]:
        return self.selection.index(name) if self.selection else (...,)


class Merge:
    """Each coordinate's weighted mean over the updates that hold it. Any other keeps its old value.

    Updates are added one at a time, so memory does not grow with their number. Averaging changes
    instead of values leaves a weight that no client moved exactly as it was.
    """

    def __init__(self, old: Mapping[str, Tensor], updates: Iterable[Update] = ()) -> None:
        self._old = old
        self._sums: dict[str, _Sum] = {}
        for update in updates:
            self.add(update)

    def add(self, update: Update) -> None:
        for name, tensor in update.tensors.items():
            if name not in self._sums:
                self._sums[name] = _Sum(self._old[name], like=tensor)
            weight = update.weight * update.masks[name] if name in update.masks else update.weight
            self._sums[name].add(tensor, update.index(name), weight)

    def totals(self, name: str) -> Tensor:
        """For each entry of a tensor, the summed weight of the updates that hold it."""
        return self._sums[name].totals() if name in self._sums else torch.zeros_like(self._old[name])

    def result(self) -> Tensors:
        tiny = torch.finfo(torch.float32).tiny  # where nothing was added, this makes 0 / 0 come to 0
        return dict(self._old) | {
            name: self._old[name].addcdiv(summed.changes, summed.totals().clamp_(min=tiny))
            for name, summed in self._sums.items()
        }


class _Sum:
    """The running sum of one tensor's weighted changes, and of their weights."""

    def __init__(self, old: Tensor, like: Tensor) -> None:
        # In the order that clients keep the axes in memory, since mixed orders are several times as slow.
        order = sorted(range(like.dim()), key=like.stride, reverse=True)  # `dim_order` imports SymPy
        room = torch.empty_permuted(old.shape, order, dtype=old.dtype, device=old.device)
        self._old = room.copy_(old)
        self.changes = torch.zeros_like(self._old)
        self._scattered_weights: Tensor | None = None
        self._corner_weights: defaultdict[torch.Size, float] = defaultdict(float)

    def add(self, tensor: Tensor, index: tuple[Any, ...], weight: Tensor | float) -> None:
        _add_at(self.changes, index, (tensor - self._old[index]).mul_(weight))
        if isinstance(weight, Tensor) or _is_scattered(index):
            if self._scattered_weights is None:
                self._scattered_weights = torch.zeros_like(self.changes)
            _add_at(self._scattered_weights, index, weight)
        else:
            self._corner_weights[tensor.shape] += weight

    def totals(self) -> Tensor:
        scattered = self._scattered_weights
        totals = torch.zeros_like(self.changes) if scattered is None else scattered.clone()
        for size, weight in self._corner_weights.items():
            corner(totals, size).add_(weight)
        return totals


def merge(old: Mapping[str, Tensor], updates: Iterable[Update]) -> Tensors:
    """The `Merge` of all `updates`."""
    return Merge(old, updates).result()


def _is_scattered(index: tuple[Any, ...]) -> bool:
    return any(isinstance(part, Tensor) for part in index)


def _add_at(total: Tensor, index: tuple[Any, ...], amount: Tensor | float) -> None:
    if _is_scattered(index):
        total[index] += amount
    else:
        total[index].add_(amount)
