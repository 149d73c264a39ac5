"""The orthogonal step for a pretrained start: the smaller a tier, the further its weights move.

The full network needs little change. A narrow tier has lost most of its channels' inputs, and must relearn.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from drod.methods.clock import Clock
from drod.methods.server_rules.base import ServerRule
from drod.methods.server_rules.orthogonal import orthogonalise, resized, step_share
from drod.nn.backbones import Layout
from drod.nn.merge import Update, merge
from drod.nn.tensors import Tensors, corner
from drod.settings.section import BelowOne, Positive, Share

_ITERATIONS = 5
# A longer step changes the features faster than the head can follow.
_LONGEST_STEP = 0.1


class Tiered(ServerRule):
    step: Share = 0.013
    """How far a layer of the full network moves, as a share of its length. A tier's is this ÷ √budget."""
    stretch: Positive = 50
    """The most times that the merged change is lengthened, so that a model which has converged stays put."""
    hold: BelowOne = 0.3
    """The share of a task's rounds before the step starts to fall, in a straight line."""
    final: Share = 0.25
    """What share of the step is left in a task's last round."""
    momentum: BelowOne = 0.5

    needs_only_totals = True

    _tiers: tuple[tuple[Layout, float], ...] = ()

    def for_tiers(self, layouts: Sequence[Layout], budgets: Sequence[float]) -> ServerRule:
        rule = self.model_copy()
        rule._tiers = tuple(zip(layouts, budgets, strict=True))
        return rule

    def aggregate(
        self, weights: Tensors, updates: Iterable[Update], clock: Clock, memory: Tensors
    ) -> Tensors:
        merged = merge(weights, updates)
        for name in self._tiers[0][0].hidden_weights:
            change = merged[name] - weights[name]
            memory[name] = change + self.momentum * memory.get(name, 0.0)
            ahead = change + self.momentum * memory[name]  # Nesterov's form
            merged[name] = self._next_weight(name, weights[name], change, ahead, clock)
        return merged

    def _next_weight(self, name: str, weight: Tensor, change: Tensor, ahead: Tensor, clock: Clock) -> Tensor:
        """Each entry takes the step of the smallest tier that holds it."""
        moved = weight.clone()
        for layout, budget in self._tiers:
            if name not in layout.sizes:
                continue
            size = layout.sizes[name]
            own, own_change, own_ahead = (corner(whole, size) for whole in (weight, change, ahead))
            matrix = own_ahead.flatten(0, layout.hidden_weights[name].output_axes - 1).flatten(1)
            direction = orthogonalise(matrix, _ITERATIONS).view(size)
            share = min(self.step / budget**0.5, max(self.step, _LONGEST_STEP))
            length = torch.minimum(share * own.norm(), self.stretch * own_change.norm())
            stepped = own + resized(direction, step_share(clock, self.hold, self.final) * length)
            corner(moved, size).copy_(resized(stepped, own.norm()))
        return moved.where(change != 0, weight)
