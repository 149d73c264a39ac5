"""Shortcut tiering: smaller models drop whole branches and keep every shortcut."""

from drod.methods.geometry.allowance import Allowance
from drod.methods.geometry.base import Geometry
from drod.nn.shape import Shape


class Shortcut(Geometry):
    def cut(self, allowance: Allowance) -> Shape:
        if allowance.budget == 1:
            return allowance.width_slice
        stages = allowance.network.stages
        branches = {stages.index(stage) for stage in stages}
        for block in range(len(stages)):
            if allowance.misses(allowance.widest(branches=branches))[0] >= 0:
                break
            branches.add(block)
        return allowance.fit(allowance.widest(branches=branches))
