"""From budgets to nested shapes."""

from drod.geometry.allowance import TOLERANCE, Allowance
from drod.geometry.base import Geometry
from drod.geometry.depth import Depth
from drod.geometry.dual_ratio import DualRatio
from drod.geometry.shortcut import Shortcut
from drod.geometry.tiers import solve_tiers
from drod.geometry.width import Width
from drod.registry import Registry

GEOMETRIES = Registry(
    "method.geometry",
    Geometry,
    {
        "drod": DualRatio,
        "width": Width,
        "shortcut": Shortcut,
        "depth": Depth,
    },
)

__all__ = ["GEOMETRIES", "TOLERANCE", "Allowance", "Geometry", "solve_tiers"]
