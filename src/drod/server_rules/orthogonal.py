"""A server step after Muon (Jordan et al., 2024): each convolution moves as far in its weak directions as
in its strong ones.

Averaging over clients removes most of the noise in a round's change, which leaves it safe to lengthen.
"""

from collections.abc import Iterable

from torch import Tensor

from drod.clock import Clock
from drod.server_rules.base import ServerRule
from drod.settings.section import CountOrZero, Positive
from drod.slicing import Update, merge
from drod.tensors import Tensors

# Muon's quintic. It trades convergence for speed: singular values end between about 0.7 and 1.2.
_QUINTIC = (3.4445, -4.7750, 2.0315)
_TINY = 1e-12


class Orthogonal(ServerRule):
    rate: Positive = 3.5
    """How many times the length of the merged change a convolution moves, in the first half of a task."""
    final_rate: Positive = 1.0
    """What that falls to, in a straight line, by the task's last round."""
    iterations: CountOrZero = 5
    """With none, the change keeps its direction."""

    def aggregate(
        self, weights: Tensors, updates: Iterable[Update], clock: Clock, memory: Tensors
    ) -> Tensors:
        fallen = max(0.0, 2 * clock.round / (clock.rounds - 1) - 1) if clock.rounds > 1 else 1.0
        rate = self.rate + fallen * (self.final_rate - self.rate)
        merged = merge(weights, updates)
        for name, weight in weights.items():
            if weight.dim() == 4:
                change = merged[name] - weight
                # The mask keeps still the weights that no client held.
                direction = orthogonalise(change.flatten(1), self.iterations).view_as(change) * (change != 0)
                merged[name] = weight + direction * (rate * change.norm() / (direction.norm() + _TINY))
        return merged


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
