"""Width slicing: the stream and the branches narrow together."""

from drod.geometry.allowance import Allowance
from drod.geometry.base import Geometry
from drod.shape import Shape


class Width(Geometry):
    def cut(self, allowance: Allowance) -> Shape:
        return allowance.width_slice
