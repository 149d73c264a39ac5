"""The base class of geometries."""

from typing import ClassVar

from drod.methods.geometry.allowance import Allowance
from drod.methods.registry import Method
from drod.nn.shape import Shape


class Geometry(Method):
    """Turns a budget into the shape of a sub-model."""

    counts_inner_exits: ClassVar[bool] = True
    """Whether a tier's budget also pays for the smaller tiers' classifiers, which it holds."""

    def cut(self, allowance: Allowance) -> Shape:
        """The shape for one budget, within `allowance.limit`. Name only its last exit."""
        raise NotImplementedError
