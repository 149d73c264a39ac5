"""What each tier will look like and cost, worked out without training."""

from statistics import fmean

from drod.data import class_count
from drod.display import Display
from drod.experiment import assemble
from drod.geometry import TOLERANCE, Allowance
from drod.model import Ladder
from drod.results import TierPlan
from drod.settings import Settings


def plan_tiers(settings: Settings, display: Display) -> tuple[TierPlan, ...]:
    experiment = assemble(settings)
    return describe_tiers(experiment.ladder(class_count(settings.data, display)), settings)


def describe_tiers(ladder: Ladder, settings: Settings) -> tuple[TierPlan, ...]:
    network, full = ladder.network, ladder.network.full
    members = list(settings.fleet.members().values())
    plans = []
    for tier, (budget, shape) in enumerate(zip(settings.fleet.budgets, ladder.shapes, strict=True)):
        allowance = Allowance(
            network, budget, settings.method.theta, settings.method.match, full, shape.exits
        )
        cost = network.cost(shape)
        shortcut = fmean(kept / whole for kept, whole in zip(shape.stream, full.stream, strict=True) if kept)
        hidden = fmean(shape.hidden[block] / full.hidden[block] for block in range(shape.exits[-1]))
        plans.append(
            TierPlan(
                budget=budget,
                clients=members.count(tier),
                params=cost.params,
                macs=cost.macs,
                target_params=allowance.target.params,
                target_macs=allowance.target.macs,
                matched=abs(allowance.misses(shape)[0]) <= TOLERANCE,
                stream=shape.stream,
                hidden=shape.hidden,
                exits=shape.exits,
                shortcut_ratio=shortcut,
                branch_ratio=hidden / shortcut,
            )
        )
    return tuple(plans)


def budget_warnings(plans: tuple[TierPlan, ...], settings: Settings) -> list[str]:
    field, noun = ("macs", "multiply-adds") if settings.method.match == "flops" else ("params", "parameters")
    return [
        f"Tier {tier} is not matched to its budget: its {noun} are "
        f"{getattr(plan, field) / getattr(plan, f'target_{field}') - 1:+.1%} off the target."
        for tier, plan in enumerate(plans)
        if not plan.matched
    ]
