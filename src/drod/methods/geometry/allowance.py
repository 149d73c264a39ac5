"""One tier's budget, and the tools that a geometry uses to spend it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from drod.methods.geometry.rounding import round_widths
from drod.nn.backbones import ResNet
from drod.nn.shape import Cost, Shape

TOLERANCE = 0.005
"""A tier is matched when its cost is this near its target."""

_BISECTIONS = 40
# A second cost that misses by more than this on the curve could be met only by leaving the curve.
_SECOND_COST_REACH = 0.08


@dataclass(frozen=True)
class Allowance:
    network: ResNet
    budget: float
    theta: float
    match: Literal["flops", "params"]
    limit: Shape
    """The next larger tier, which must contain this one."""
    inner_exits: tuple[int, ...] = ()

    @cached_property
    def width_slice(self) -> Shape:
        """The whole network at √budget of its width."""
        full, ratio = self.network.full, self.budget**0.5
        stream, hidden = (
            tuple(max(1, round(ratio * width)) for width in widths) for widths in (full.stream, full.hidden)
        )
        return replace(full, stream=stream, hidden=hidden)

    @cached_property
    def target(self) -> Cost:
        return self.network.cost(self.width_slice)

    def misses(self, shape: Shape) -> tuple[float, float]:
        """How far `shape` is above the target, as a share of it: on the matched cost, then the other."""
        exits = sorted({depth for depth in self.inner_exits if depth < shape.exits[-1]})
        cost = self.network.cost(replace(shape, exits=(*exits, shape.exits[-1])))
        macs, params = cost.macs / self.target.macs - 1, cost.params / self.target.params - 1
        return (macs, params) if self.match == "flops" else (params, macs)

    def widest(self, depth: int | None = None, branches: Collection[int] | None = None) -> Shape:
        """The limit, cut to its first `depth` blocks and to the `branches` of the blocks named."""
        depth = depth or self.limit.exits[-1]
        kept = range(depth) if branches is None else branches
        last_stage = self.network.stages[depth - 1]
        return Shape(
            tuple(width if stage <= last_stage else 0 for stage, width in enumerate(self.limit.stream)),
            tuple(width if block in kept else 0 for block, width in enumerate(self.limit.hidden)),
            exits=(depth,),
        )

    def fit(self, widest: Shape, theta: float = 0.0, both_costs: bool = False) -> Shape:
        """Narrow `widest` to the target along s = ρ^((1−θ)/2), b = ρ^θ.

        b·s² leaves out the stem, the projections and the head, so ρ is solved on the counted cost.
        With `both_costs`, the cost that is not matched is met as well where the curve passes near it.
        """
        full = self.network.full
        limits = widest.stream + widest.hidden

        def on_curve(rho: float, scale: float = 1.0) -> list[float]:
            s, b = scale * rho ** ((1 - theta) / 2), rho**theta
            ideal = [s * width for width in full.stream] + [b * s * width for width in full.hidden]
            return [min(max(width, 1), limit) for width, limit in zip(ideal, limits, strict=True)]

        def as_shape(widths: list[float] | list[int]) -> Shape:
            stages = len(full.stream)
            return replace(widest, stream=tuple(widths[:stages]), hidden=tuple(widths[stages:]))  # type: ignore[arg-type]

        rho = _largest(lambda rho: self.misses(as_shape(on_curve(rho)))[0] <= 0)
        # Near θ = 1 the stream alone can outspend a small budget, and then it has to narrow too.
        scale = _largest(lambda scale: self.misses(as_shape(on_curve(rho, scale)))[0] <= 0)
        ideal = on_curve(rho, scale)
        costs = 2 if both_costs and abs(self.misses(as_shape(ideal))[1]) < _SECOND_COST_REACH else 1

        def errors(widths: list[int]) -> list[float]:
            return [abs(miss) / TOLERANCE for miss in self.misses(as_shape(widths))[:costs]]

        return as_shape(round_widths(ideal, limits, len(full.stream), errors))


def _largest(affordable: Callable[[float], bool]) -> float:
    """The largest affordable value in (0, 1], or nearly 0 if there is none."""
    if affordable(1.0):
        return 1.0
    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if affordable(middle) else (low, middle)
    return high
