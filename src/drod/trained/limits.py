"""From `fleet.limits`, such as megabytes or multiply-adds, to the budgets that meet them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path

from rich.filesize import decimal

from drod._utils.errors import DrodError
from drod.methods.experiment import Experiment, assemble
from drod.nn.backbones import Layout
from drod.nn.ladder import Ladder
from drod.runs.folder import stored_settings
from drod.settings import Settings, load_settings
from drod.settings.limits import Limit, parse_limit
from drod.trained.memory import LIBRARY_BYTES, file_bytes, process_bytes

_CORRECTIONS = 3
_BISECTIONS = 12
_ATTEMPTS = 13
_SMALLEST_BUDGET = 1e-6

_Costs = dict[str, int]
"""A tier's cost in each unit."""
_Solve = Callable[[list[float]], Sequence[_Costs]]


def meet_limits(settings: Settings, classes: int) -> Settings:
    """`settings` with the `fleet.budgets` whose tiers come just under `fleet.limits`."""
    limits = [parse_limit(text) for text in settings.fleet.limits]
    for text, limit in zip(settings.fleet.limits, limits, strict=True):
        if limit.unit == "memory" and limit.amount <= LIBRARY_BYTES:
            raise DrodError(
                f"fleet.limits asks for {text}, but a client that trains takes {decimal(LIBRARY_BYTES)} "
                "before it has a model. Raise that limit, or use the preset frozen."
            )
    experiment = assemble(settings)
    network = experiment.ladder(classes).network
    (full,) = _costs(experiment, [network.layout(network.full)])
    budgets = [_scaled(1.0, limit, full, 1.0) for limit in limits]
    _require_falling(budgets, settings)

    def solve(budgets: list[float]) -> Sequence[_Costs]:
        # Not validated, since a trial may give two tiers the same budget.
        fleet = settings.fleet.model_copy(update={"budgets": tuple(budgets)})
        trial = replace(experiment, settings=settings.model_copy(update={"fleet": fleet}))
        return _costs(trial, trial.ladder(classes).layouts)

    # Cost is mostly near to proportional to the budget, and then a few corrections come close.
    with suppress(DrodError):
        for _ in range(_CORRECTIONS):
            budgets = [_scaled(*tier, 1.0) for tier in zip(budgets, limits, solve(budgets), strict=True)]
            _require_falling(budgets, settings)
        return _tightened(budgets, limits, solve, settings)
    return _tightened(_bisected(limits, full, solve), limits, solve, settings)


def limits_as_begun(settings: Settings, classes: int, out: Path) -> Settings:
    """As `meet_limits`, but a run in `out` keeps its budgets, which another version may have solved."""
    if (stored := stored_settings(out)) and stored.fleet.limits == settings.fleet.limits:
        return load_settings(settings, {"fleet.budgets": stored.fleet.budgets})
    return meet_limits(settings, classes)


def _tightened(budgets: list[float], limits: Sequence[Limit], solve: _Solve, settings: Settings) -> Settings:
    """Lower the budgets of the tiers that are over their limits, until none is."""
    _require_falling(budgets, settings)
    for attempt in range(1, _ATTEMPTS + 1):
        costs = solve(budgets)
        if not (over := _over(limits, costs)):
            return load_settings(settings, {"fleet.budgets": budgets})
        budgets = [
            _scaled(budget, limit, cost, 0.995**attempt**2) if tier in over else budget
            for tier, (budget, limit, cost) in enumerate(zip(budgets, limits, costs, strict=True))
        ]
        _require_falling(budgets, settings)
    tier = over[0]
    unit = limits[over[0]].unit
    raise DrodError(
        f"No tier is as small as {settings.fleet.limits[tier]}, which fleet.limits asks: the smallest found "
        f"has {costs[tier][unit]:,} {'bytes of memory' if unit == 'memory' else unit}. Raise that limit."
    )


def limit_warnings(ladder: Ladder, experiment: Experiment) -> list[str]:
    """An extension keeps its shapes, so a larger head can take a tier past its limit."""
    texts = experiment.settings.fleet.limits
    over = _over([parse_limit(text) for text in texts], _costs(experiment, ladder.layouts))
    return [f"With its larger head, tier {tier} is over its limit of {texts[tier]}." for tier in over]


def _bisected(limits: Sequence[Limit], full: _Costs, solve: _Solve) -> list[float]:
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


def _over(limits: Sequence[Limit], costs: Sequence[_Costs]) -> list[int]:
    return [
        tier
        for tier, limit in enumerate(limits)
        if limit.unit != "ratio" and costs[tier][limit.unit] > limit.amount
    ]


def _costs(experiment: Experiment, layouts: Sequence[Layout]) -> list[_Costs]:
    return [
        {
            "bytes": file_bytes(layout, experiment.settings.calibrates),
            "multiply-adds": layout.cost().macs,
            "parameters": layout.cost().params,
            "memory": process_bytes(experiment, layout, tier),
        }
        for tier, layout in enumerate(layouts)
    ]


def _scaled(budget: float, limit: Limit, costs: _Costs, margin: float) -> float:
    """The budget that would meet `limit`, given that `budget` led to `costs`."""
    if limit.unit == "ratio":
        return limit.amount
    fixed = LIBRARY_BYTES if limit.unit == "memory" else 0
    scaled = margin * budget * (limit.amount - fixed) / (costs[limit.unit] - fixed)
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
