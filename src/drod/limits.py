"""From `fleet.limits`, such as megabytes or multiply-adds, to the budgets that meet them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from drod.backbones import Layout
from drod.errors import DrodError
from drod.experiment import assemble
from drod.footprint import file_bytes
from drod.model import Ladder
from drod.settings import Settings, load_settings
from drod.settings.limits import Limit, parse_limit

_ATTEMPTS = 16
# Cost is nearly proportional to the budget, so a few corrections come close. After them, budgets only fall.
_FREE_ATTEMPTS = 3
_SMALLEST_BUDGET = 1e-6


def meet_limits(settings: Settings, classes: int) -> Settings:
    """`settings` with the `fleet.budgets` whose tiers come just under `fleet.limits`."""
    limits = [parse_limit(text) for text in settings.fleet.limits]
    experiment = assemble(settings)
    network = experiment.ladder(classes).network
    full = network.layout(network.full)
    budgets = [_scaled(1.0, limit, full, 1.0) for limit in limits]
    _require_falling(budgets, settings)
    for attempt in range(_ATTEMPTS):
        candidate = load_settings(settings, {"fleet.budgets": budgets})
        layouts = replace(experiment, settings=candidate).ladder(classes).layouts
        over = _over(limits, layouts)
        free = attempt < _FREE_ATTEMPTS
        if not over and not free:
            return candidate
        margin = 1.0 if free else 0.995 ** (attempt - _FREE_ATTEMPTS + 1) ** 2
        budgets = [
            _scaled(budget, limit, layout, margin) if free or tier in over else budget
            for tier, (budget, limit, layout) in enumerate(zip(budgets, limits, layouts, strict=True))
        ]
        _require_falling(budgets, settings)
    tier = over[0]
    raise DrodError(
        f"No tier is as small as {settings.fleet.limits[tier]}, which fleet.limits asks: the smallest found "
        f"has {_measure(layouts[tier], limits[tier].unit):,} {limits[tier].unit}. Raise that limit."
    )


def limit_warnings(ladder: Ladder, settings: Settings) -> list[str]:
    """An extension keeps its shapes, so a larger head can take a tier past its limit."""
    texts = settings.fleet.limits
    over = _over([parse_limit(text) for text in texts], ladder.layouts)
    return [f"With its larger head, tier {tier} is over its limit of {texts[tier]}." for tier in over]


def _over(limits: Sequence[Limit], layouts: Sequence[Layout]) -> list[int]:
    return [
        tier
        for tier, limit in enumerate(limits)
        if limit.unit != "ratio" and _measure(layouts[tier], limit.unit) > limit.amount
    ]


def _measure(layout: Layout, unit: str) -> int:
    cost = layout.cost()
    return {"bytes": file_bytes(layout), "multiply-adds": cost.macs, "parameters": cost.params}[unit]


def _scaled(budget: float, limit: Limit, layout: Layout, margin: float) -> float:
    """The budget that would meet `limit`, given that `budget` led to `layout`."""
    if limit.unit == "ratio":
        return limit.amount
    scaled = margin * budget * limit.amount / _measure(layout, limit.unit)
    return min(1.0, max(_SMALLEST_BUDGET, float(f"{scaled:.3g}")))


def _require_falling(budgets: list[float], settings: Settings) -> None:
    for tier, (larger, smaller) in enumerate(pairwise(budgets)):
        if larger <= smaller:
            first, second = settings.fleet.limits[tier : tier + 2]
            if smaller == 1:
                fault = (
                    f"The whole network is within both {first} and {second}. Drop one, or raise model.width."
                )
            elif larger == _SMALLEST_BUDGET:
                fault = f"No tier is as small as {first} or {second}. Raise them."
            else:
                fault = f"{second} allows no less than {first}. List the tiers from the largest down."
            raise DrodError(f"fleet.limits: {fault}")
