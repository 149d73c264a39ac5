"""DROD's geometry (Sezer and Soysal, 2026): one ratio for the stream and another for the branches.

A tier keeps a share s of the channels on the shortcuts, and each branch's hidden layer a share b of those.
A residual block then costs b·s² of the full one, so the tiers of budget ρ lie on the curve b·s² = ρ.
θ picks the point on it: 0 is width slicing, and 1 keeps the whole stream.
A block without a shortcut has to carry the stream, so its hidden layer keeps the share s.
"""

from drod.methods.geometry.allowance import Allowance
from drod.methods.geometry.base import Geometry
from drod.nn.shape import Shape


class DualRatio(Geometry):
    def cut(self, allowance: Allowance) -> Shape:
        if allowance.theta == 0 or allowance.budget == 1:
            return allowance.width_slice
        return allowance.fit(allowance.widest(), allowance.theta, both_costs=True)
