"""Ordered Dropout, from FjORD (Horváth et al., 2021): each step trains one affordable tier."""

import numpy as np
from torch import Tensor

from drod.methods.losses import soft_cross_entropy
from drod.methods.schemes.base import Scheme, Step


class Fjord(Scheme):
    distill: bool = False
    """Train the client's own tier on the labels, and the drawn one on that tier's predictions."""

    trains_smaller_tiers = True
    replayable = True

    def draw_tiers(
        self, own: int, budgets: tuple[float, ...], steps: int, rng: np.random.Generator
    ) -> list[int]:
        return [int(tier) for tier in rng.integers(own, len(budgets), size=steps)]

    def loss(self, step: Step) -> Tensor:
        if not self.distill or step.drawn == step.own:
            return step.objective(step.logits(step.drawn))
        teacher, student = step.logits(step.own), step.logits(step.drawn)
        return step.objective(teacher) + soft_cross_entropy(student, teacher)
