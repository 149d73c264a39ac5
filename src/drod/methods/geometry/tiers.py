"""Solves all the budgets of a run, so that each tier contains the next."""

from dataclasses import replace

from drod._utils.errors import DrodError
from drod.methods.geometry.allowance import Allowance
from drod.methods.geometry.base import Geometry
from drod.nn.backbones import Backbone
from drod.nn.shape import Shape
from drod.settings import Settings
from drod.settings.schema import MethodSettings


def solve_tiers(geometry: Geometry, network: Backbone, settings: Settings) -> tuple[Shape, ...]:
    """Each tier's shape, largest first. A tier also holds the exits of all smaller ones."""
    shapes = _cut_each(geometry, network, settings, exits=[])
    exits = [shape.exits[-1] for shape in shapes]
    if geometry.counts_inner_exits and len(set(exits)) > 1:
        shapes = _cut_each(geometry, network, settings, exits)  # now that it is known which there are
        exits = [shape.exits[-1] for shape in shapes]
    return tuple(replace(shape, exits=tuple(sorted(set(exits[tier:])))) for tier, shape in enumerate(shapes))


def allowance_at(
    side: int, network: Backbone, budget: float, method: MethodSettings, limit: Shape, exits: tuple[int, ...]
) -> Allowance:
    """For a tier that shrinks its images to `side`, unless that is 0.

    The geometry then gets the network at that size, with the budget as a share of that network.
    """
    if side:
        whole = network.cost(network.full)
        network = replace(network, image_size=side)
        if method.match == "flops":
            budget = min(1.0, budget * whole.macs / network.cost(network.full).macs)
    return Allowance(network, budget, method.theta, method.match, replace(limit, side=0), exits)


def _side(network: Backbone, budget: float, ratio: float) -> int:
    """The `Shape.side` of a tier."""
    if ratio < 1 and not network.shrinks_images:
        raise DrodError(f"The backbone {network.name} takes images at one size. Set method.side_ratio=1.")
    return max(1, round(ratio * network.image_size)) if ratio < 1 and budget <= ratio**2 else 0


def _cut_each(geometry: Geometry, network: Backbone, settings: Settings, exits: list[int]) -> list[Shape]:
    shapes = [network.full]
    for tier, budget in enumerate(settings.fleet.budgets):
        side = _side(network, budget, settings.method.side_ratio)
        allowance = allowance_at(side, network, budget, settings.method, shapes[-1], tuple(exits[tier + 1 :]))
        shape = geometry.cut(allowance)
        if not _is_within(shape, allowance):
            raise DrodError(
                f"The geometry {type(geometry).__name__} gave tier {tier} {shape}. A tier needs whole "
                f"channel counts, a stream in every stage that it runs, and must fit in {allowance.limit}."
            )
        shapes.append(replace(shape, side=side))
    return shapes[1:]


def _is_within(shape: Shape, allowance: Allowance) -> bool:
    limit = allowance.limit
    return (
        isinstance(shape, Shape)
        and (len(shape.stream), len(shape.hidden)) == (len(limit.stream), len(limit.hidden))
        and all(type(width) is int and width >= 0 for width in shape.stream + shape.hidden)
        and bool(shape.exits)
        and 1 <= (depth := shape.exits[-1]) <= limit.exits[-1]
        and all(shape.stream[stage] for stage in allowance.network.stages[:depth])
        and allowance.widest(depth).contains(replace(shape, exits=()))
    )
