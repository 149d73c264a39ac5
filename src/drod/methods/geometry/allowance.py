"""One tier's budget: its target cost, and the shapes that a geometry may choose from."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from drod.nn.backbones import Backbone
from drod.nn.shape import Cost, Shape

TOLERANCE = 0.005
"""A tier is matched when its cost is this near its target."""


@dataclass(frozen=True)
class Allowance:
    network: Backbone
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
        """Narrow `widest` to the target cost along DROD's curve, s = ρ^((1−θ)/2) and b = ρ^θ.

        With `both_costs`, the cost that is not matched is met as well where the curve passes near it.
        """
        from drod.methods.geometry.drod import solve  # which imports this module

        return solve(self, widest, theta, both_costs)
