"""FIARSE (Wu et al., 2024): a smaller client gets the weights of the largest magnitude."""

from typing import Literal

import torch
from torch import Tensor

from drod._utils.errors import DrodError
from drod.methods.geometry import Allowance, Geometry
from drod.methods.schemes.base import Assignment, Scheme
from drod.nn.shape import Shape
from drod.nn.slicing import Selection
from drod.nn.tensors import Tensors
from drod.settings import Settings


class Fiarse(Scheme):
    level: Literal["channel", "weight"] = "channel"
    """Whole channels give a smaller dense model that meets the budget. Single weights are the original."""
    biased_gradient: bool = True
    """At weight level, push weights near the threshold harder, as the paper does and its code does not."""

    weighs_by_examples = False

    def check_settings(self, settings: Settings) -> None:
        if self.level == "weight" and settings.method.geometry != "width":
            raise DrodError(
                "FIARSE at weight level masks single weights of the whole network, so it cannot follow "
                f"the geometry {settings.method.geometry}. Set method.geometry=width."
            )

    def geometry(self, chosen: Geometry) -> Geometry:
        return _WholeNetwork() if self.level == "weight" else chosen

    def recalibrates(self) -> bool:
        return True

    def select(self, assignment: Assignment) -> Selection:
        if self.level == "weight":
            return Selection(assignment.layout, threshold=_threshold(assignment))
        channels = {
            group: _importance(group, assignment).argsort(descending=True, stable=True)[:width].sort().values
            for group, width in assignment.layout.widths.items()
            if width < assignment.global_layout.widths[group]
        }
        return Selection(assignment.layout, channels)

    def adjust_gradients(self, gradients: Tensors, weights: Tensors, selection: Selection) -> None:
        if (threshold := selection.threshold) and self.biased_gradient:
            for name in gradients.keys() & selection.layout.prunable:
                magnitude = weights[name].abs()
                gradients[name] *= 1 + 2 * threshold * magnitude / (magnitude + threshold) ** 2


class _WholeNetwork(Geometry):
    def cut(self, allowance: Allowance) -> Shape:
        return allowance.network.full


def _threshold(assignment: Assignment) -> float:
    """The smallest magnitude among the share of weights that the budget keeps."""
    if assignment.budget == 1:
        return 0.0
    pooled = torch.cat([assignment.weights[name].flatten() for name in assignment.layout.prunable]).abs_()
    kept = max(1, int(assignment.budget * len(pooled)))
    return float(pooled.kthvalue(len(pooled) - kept + 1).values)


def _importance(group: str, assignment: Assignment) -> Tensor:
    """Each channel's mean weight magnitude, summed over the tier's layers that write or read it."""
    scores = []
    for name, (axes, role, _) in assignment.layout.wiring.parameters.items():
        if role == "weight" and group in axes:
            others = [axis for axis in range(len(axes)) if axis != axes.index(group)]
            scores.append(assignment.weights[name].abs().mean(others))
    return torch.stack(scores).sum(dim=0)
