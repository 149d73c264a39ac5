"""ScaleFL (Ilhan et al., 2023): tiers cut in width and depth alike, with exits that learn from the last."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from drod.methods.geometry import Allowance, Geometry
from drod.methods.schemes.base import Scheme, Step
from drod.nn.shape import Shape
from drod.settings.section import BelowOne, NonNegative, Positive

_EXIT_CONVS = 3


class ScaleFL(Scheme):
    beta: NonNegative = 0.05
    """The weight of distillation."""
    temperature: Positive = 3.0
    warm_up: BelowOne = 0.25
    """The share of each task's rounds that run without distillation."""
    class_mean: bool = False
    """Divide the divergence by the number of classes, as the authors' code does."""

    weighs_by_examples = False
    scales_by_width = True

    def geometry(self, chosen: Geometry) -> Geometry:
        return _EvenSplit()

    def recalibrates(self) -> bool:
        return True

    def loss(self, step: Step) -> Tensor:
        exits = step.exits(step.drawn)
        terms = [step.objective(logits) for logits in exits]
        if step.clock.round >= self.warm_up * step.clock.rounds:
            for index, logits in enumerate(exits[:-1]):
                terms[index] = terms[index] + self.beta * self.temperature**2 * self.divergence(
                    logits, exits[-1]
                )
        weighted = [rank * term for rank, term in enumerate(terms, start=1)]
        return torch.stack(weighted).sum() / (len(terms) * (len(terms) + 1) / 2)

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        student, teacher = (F.log_softmax(logits / self.temperature, dim=1) for logits in (student, teacher))
        divergence = F.kl_div(student, teacher, reduction="batchmean", log_target=True)
        return divergence / student.shape[1] if self.class_mean else divergence


class _EvenSplit(Geometry):
    """The depth whose share of the blocks is nearest to the share of the width that it can afford."""

    counts_inner_exits = False

    def cut(self, allowance: Allowance) -> Shape:
        full = allowance.network.full
        if allowance.budget == 1:
            return replace(full, exit_convs=_EXIT_CONVS)
        depths = range(1, allowance.limit.exits[-1] + 1)
        widest = [replace(allowance.widest(depth), exit_convs=_EXIT_CONVS) for depth in depths]
        deep_enough = [shape for shape in widest if allowance.misses(shape)[0] >= 0] or widest[-1:]
        return min(
            (allowance.fit(shape) for shape in deep_enough),
            key=lambda shape: abs(shape.exits[-1] / len(full.hidden) - shape.stream[0] / full.stream[0]),
        )
