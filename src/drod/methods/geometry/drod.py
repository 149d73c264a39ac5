"""DROD's geometry (Sezer and Soysal, 2026): one ratio for the stream and another for the branches.

A tier keeps a share s of the channels on the shortcuts, and each branch's hidden layer a share b of those.
A residual block then costs b·s² of the full one, so the tiers of budget ρ lie on the curve b·s² = ρ.
θ picks the point on it: 0 is width slicing, and 1 keeps the whole stream.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from drod.methods.geometry.allowance import TOLERANCE, Allowance
from drod.methods.geometry.base import Geometry
from drod.methods.geometry.rounding import round_widths
from drod.nn.shape import Shape

_BISECTIONS = 40
# A second cost that misses by more than this on the curve could be met only by leaving the curve.
_SECOND_COST_REACH = 0.08


class DualRatio(Geometry):
    def cut(self, allowance: Allowance) -> Shape:
        if allowance.theta == 0 or allowance.budget == 1:
            return allowance.width_slice
        return solve(allowance, allowance.widest(), allowance.theta, both_costs=True)


def ratios(rho: float, theta: float) -> tuple[float, float]:
    """The stream's ratio s = ρ^((1−θ)/2) and the branch's ratio b = ρ^θ."""
    return rho ** ((1 - theta) / 2), rho**theta


def solve(allowance: Allowance, widest: Shape, theta: float, both_costs: bool) -> Shape:
    """The shape on the curve, within `widest`, whose counted cost meets the allowance's target.

    b·s² leaves out the stem, the projections and the head, so ρ is found by bisection on the counted cost.
    """
    full = allowance.network.full
    limits, stages = widest.stream + widest.hidden, len(full.stream)

    def on_curve(rho: float, scale: float = 1.0) -> list[float]:
        s, b = ratios(rho, theta)
        s *= scale
        ideal = [s * width for width in full.stream] + [b * s * width for width in full.hidden]
        return [min(max(width, 1), limit) for width, limit in zip(ideal, limits, strict=True)]

    def as_shape(widths: list[Any]) -> Shape:
        return replace(widest, stream=tuple(widths[:stages]), hidden=tuple(widths[stages:]))

    def misses(widths: list[Any]) -> tuple[float, float]:
        return allowance.misses(as_shape(widths))

    rho = _largest(lambda rho: misses(on_curve(rho))[0] <= 0)
    # Near θ = 1 the stream alone can cost more than a small budget, and then it has to narrow too.
    scale = _largest(lambda scale: misses(on_curve(rho, scale))[0] <= 0)
    ideal = on_curve(rho, scale)
    costs = 2 if both_costs and abs(misses(ideal)[1]) < _SECOND_COST_REACH else 1

    def errors(widths: list[int]) -> list[float]:
        return [abs(miss) / TOLERANCE for miss in misses(widths)[:costs]]

    return as_shape(round_widths(ideal, limits, stages, errors))


def _largest(affordable: Callable[[float], bool]) -> float:
    """The largest affordable value in (0, 1], or nearly 0 if there is none."""
    if affordable(1.0):
        return 1.0
    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if affordable(middle) else (low, middle)
    return high
