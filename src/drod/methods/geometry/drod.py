"""DROD's geometry (Sezer and Soysal, 2026): one ratio for the stream and another for the branches."""

from drod.methods.geometry.allowance import Allowance
from drod.methods.geometry.base import Geometry
from drod.nn.shape import Shape


class DualRatio(Geometry):
    def cut(self, allowance: Allowance) -> Shape:
        if allowance.theta == 0 or allowance.budget == 1:
            return allowance.width_slice
        return allowance.fit(allowance.widest(), allowance.theta, both_costs=True)
