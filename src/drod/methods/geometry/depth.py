"""Depth tiering: smaller models stop early, at a classifier of their own."""

from drod.methods.geometry.allowance import Allowance
from drod.methods.geometry.base import Geometry
from drod.nn.shape import Shape


class Depth(Geometry):
    def cut(self, allowance: Allowance) -> Shape:
        if allowance.budget == 1:
            return allowance.width_slice
        candidates = [allowance.widest(depth) for depth in range(1, allowance.limit.exits[-1] + 1)]
        deep_enough = (shape for shape in candidates if allowance.misses(shape)[0] >= 0)
        return allowance.fit(next(deep_enough, candidates[-1]))
