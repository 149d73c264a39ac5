"""Width slicing: the stream and the branches narrow together."""

from drod.methods.geometry.allowance import Allowance
from drod.methods.geometry.base import Geometry
from drod.nn.shape import Shape


class Width(Geometry):
    def cut(self, allowance: Allowance) -> Shape:
        return allowance.width_slice
