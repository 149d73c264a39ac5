"""From `fleet.limits`, such as megabytes or multiply-adds, to the budgets that meet them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise

from drod._utils.errors import DrodError
from drod.federated.memory import file_bytes
from drod.methods.experiment import assemble
from drod.nn.backbones import Layout
from drod.nn.ladder import Ladder
from drod.settings import Settings, load_settings
from drod.settings.limits import Limit, parse_limit

_CORRECTIONS = 3
_BISECTIONS = 12
_ATTEMPTS = 13
_SMALLEST_BUDGET = 1e-6

_Solve = Callable[[list[float]], Sequence[Layout]]


def meet_limits(settings: Settings, classes: int) -> Settings:
    """`settings` with the `fleet.budgets` whose tiers come just under `fleet.limits`."""
    limits = [parse_limit(text) for text in settings.fleet.limits]
    experiment = assemble(settings)
    network = experiment.ladder(classes).network
    full = network.layout(network.full)
    budgets = [_scaled(1.0, limit, full, 1.0) for limit in limits]
    _require_falling(budgets, settings)

    def solve(budgets: list[float]) -> Sequence[Layout]:
        # Not validated, since a trial may give two tiers the same budget.
        fleet = settings.fleet.model_copy(update={"budgets": tuple(budgets)})
        return (
            replace(experiment, settings=settings.model_copy(update={"fleet": fleet})).ladder(classes).layouts
        )

    # Cost is mostly near to proportional to the budget, and then a few corrections come close.
    with suppress(DrodError):
        for _ in range(_CORRECTIONS):
            budgets = [_scaled(*tier, 1.0) for tier in zip(budgets, limits, solve(budgets), strict=True)]
            _require_falling(budgets, settings)
        return _tightened(budgets, limits, solve, settings)
    return _tightened(_bisected(limits, full, solve), limits, solve, settings)


def _tightened(budgets: list[float], limits: Sequence[Limit], solve: _Solve, settings: Settings) -> Settings:
    """Lower the budgets of the tiers that are over their limits, until none is."""
    _require_falling(budgets, settings)
    for attempt in range(1, _ATTEMPTS + 1):
        layouts = solve(budgets)
        if not (over := _over(limits, layouts)):
            return load_settings(settings, {"fleet.budgets": budgets})
        budgets = [
            _scaled(budget, limit, layout, 0.995**attempt**2) if tier in over else budget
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


def _bisected(limits: Sequence[Limit], full: Layout, solve: _Solve) -> list[float]:
    """Slower, but it copes with tiers that stop early, which save far more parameters than multiply-adds."""
    brackets = []
    for limit in limits:
        start = _scaled(1.0, limit, full, 1.0)
        brackets.append([start, start] if limit.unit == "ratio" or start == 1 else [_SMALLEST_BUDGET, 1.0])
    for _ in range(_BISECTIONS):
        middles = (low if low == high else float(f"{(low * high) ** 0.5:.3g}") for low, high in brackets)
        trial = list(accumulate(middles, min))
        over = _over(limits, solve(trial))
        for tier, (low, high) in enumerate(brackets):
            if low < trial[tier] < high:
                brackets[tier][tier in over] = trial[tier]
    return [low for low, _ in brackets]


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
