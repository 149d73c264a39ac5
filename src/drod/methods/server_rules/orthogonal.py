"""A server step after Muon (Jordan et al., 2024): each hidden layer moves as far in its weak directions as
in its strong ones.

Averaging over clients removes most of the noise in a round's change, which leaves it safe to lengthen.
A normalisation after a layer ignores its weights' length, so a step is measured as a share of that length.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from drod._utils.errors import DrodError
from drod.methods.clock import Clock
from drod.methods.server_rules.base import ServerRule
from drod.nn.backbones import Layout
from drod.nn.merge import Merge, Update
from drod.nn.tensors import Tensors
from drod.settings.section import BelowOne, CountOrZero, NonNegative, Positive, Share

# Muon's quintic. It trades convergence for speed: singular values end between about 0.7 and 1.2.
_QUINTIC = (3.4445, -4.7750, 2.0315)
_TINY = 1e-12


class Orthogonal(ServerRule):
    step: Share = 0.175
    """How far a layer moves in a task's first rounds, as a share of its own length."""
    stretch: Positive = 50
    """The most times that the merged change is lengthened, so that a model which has converged stays put."""
    shared_stretch: Positive | None = None
    """A `stretch` for the weights that every client holds, where they are at most half of a layer.

    They then take a step of their own, so that small tiers can relearn while a pretrained rest moves little.
    """
    hold: BelowOne = 0.3
    """The share of a task's rounds before the step starts to fall, in a straight line."""
    final: Share = 0.12
    """What share of the step is left in a task's last round."""
    task_decay: NonNegative = 0.0
    """After t tasks, the step is divided by √(1 + this · t), since ever more is there to be forgotten."""
    momentum: BelowOne = 0.5
    iterations: CountOrZero = 5
    """With none, the change keeps its direction."""

    needs_only_totals = True

    _rows: dict[str, int] | None = None
    """The number of outputs of each weight that takes this step. The others take the mean."""

    def for_layout(self, layout: Layout) -> ServerRule:
        rule = self.model_copy()
        weights = layout.hidden_weights.items()
        rule._rows = {name: math.prod(layout.sizes[name][: weight.output_axes]) for name, weight in weights}
        return rule

    def aggregate(
        self, weights: Tensors, updates: Iterable[Update], clock: Clock, memory: Tensors
    ) -> Tensors:
        if self._rows is None:
            raise DrodError("This orthogonal rule knows no layers. Use the copy that its for_layout returns.")
        merging = Merge(weights, updates)
        merged = merging.result()
        for name, weight in weights.items():
            if (rows := self._rows.get(name)) is None:
                continue
            change = merged[name] - weight
            memory[name] = change + self.momentum * memory.get(name, 0.0)
            ahead = change + self.momentum * memory[name]  # Nesterov's form
            merged[name] = self._next_weight(weight, change, ahead, merging.totals(name), rows, clock)
        return merged

    def _next_weight(
        self, weight: Tensor, change: Tensor, ahead: Tensor, totals: Tensor, rows: int, clock: Clock
    ) -> Tensor:
        """`totals` is the summed weight of the clients that hold each entry of `weight`."""

        def step(weight: Tensor, change: Tensor, ahead: Tensor, stretch: float) -> Tensor:
            direction = orthogonalise(ahead.reshape(rows, -1), self.iterations).view_as(change)
            length = torch.minimum(self.step * weight.norm(), stretch * change.norm())
            # The mask keeps out the weights that no client moved.
            return resized(direction * (change != 0), self._schedule(clock) * length)

        moved = weight + step(weight, change, ahead, self.stretch)
        if self.shared_stretch and (shared := totals == totals.max()).float().mean() <= 0.5:
            apart = weight + step(weight * shared, change * shared, ahead * shared, self.shared_stretch)
            moved = _as_long_as(weight, apart, shared).where(shared, moved)
        # Growth would go on task after task, until the clients' steps were lost in rounding.
        return _as_long_as(weight, moved, totals > 0)

    def _schedule(self, clock: Clock) -> float:
        return step_share(clock, self.hold, self.final) / math.sqrt(1 + self.task_decay * clock.task)


def step_share(clock: Clock, hold: float, final: float) -> float:
    """1 for the share `hold` of a task's rounds, and then a straight line down to `final`."""
    progress = clock.round / (clock.rounds - 1) if clock.rounds > 1 else 0.5
    return 1 - (1 - final) * max(0.0, progress - hold) / (1 - hold)


def _as_long_as(old: Tensor, new: Tensor, part: Tensor) -> Tensor:
    """`new`, at the length of `old`, where `part` is true; and `old` elsewhere."""
    return resized(new * part, (old * part).norm()).where(part, old)


def resized(tensor: Tensor, length: Tensor) -> Tensor:
    return tensor.mul(length / tensor.norm().clamp(min=_TINY))


def orthogonalise(matrix: Tensor, iterations: int) -> Tensor:
    """Newton–Schulz steps towards the matrix with the same singular vectors and all singular values 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T, iterations).T.contiguous()
    linear, cubic, quintic = _QUINTIC
    matrix = matrix / (matrix.norm() + _TINY)
    for _ in range(iterations):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
