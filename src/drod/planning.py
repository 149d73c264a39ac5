"""What each tier will look like and cost, worked out without training."""

from statistics import fmean

from drod.data import class_count
from drod.data.catalog import spelled_as_known
from drod.data.formats import open_source
from drod.deploy.latency import measure_latency
from drod.display import Display
from drod.experiment import Experiment, assemble
from drod.extension.growth import grown_ladder
from drod.files import as_path
from drod.footprint import file_bytes, round_bytes, training_bytes
from drod.geometry import TOLERANCE, Allowance
from drod.limits import meet_limits
from drod.model import Ladder
from drod.pretrained.source import check_network
from drod.reports.wording import cost_and_target, cost_name
from drod.results import TierPlan
from drod.runs.model_file import read_model
from drod.settings import Settings


def plan_tiers(settings: Settings, display: Display, latency: bool = False) -> tuple[TierPlan, ...]:
    check_network(settings.model)
    if settings.data.extends:
        earlier = read_model(as_path(settings.data.extends))
        catalog = spelled_as_known(open_source(settings.data, display), earlier.classes)
        classes = len({*earlier.classes, *catalog.classes})
        experiment, ladder = assemble(settings), grown_ladder(earlier.model.ladder, classes)
    else:
        classes = class_count(settings.data, display)
        experiment = assemble(meet_limits(settings, classes) if settings.fleet.limits else settings)
        ladder = experiment.ladder(classes)
    plans = describe_tiers(ladder, experiment)
    if not latency:
        return plans
    return tuple(
        plan.model_copy(update={"latency_ms": measure_latency(layout, settings.data.image_size)})
        for plan, layout in zip(plans, ladder.layouts, strict=True)
    )


def describe_tiers(ladder: Ladder, experiment: Experiment) -> tuple[TierPlan, ...]:
    settings, network, full = experiment.settings, ladder.network, ladder.network.full
    images = experiment.step_images(largest_shard=settings.train.batch)
    plans = []
    for tier, (budget, shape) in enumerate(zip(settings.fleet.budgets, ladder.shapes, strict=True)):
        allowance = Allowance(
            network, budget, settings.method.theta, settings.method.match, full, shape.exits
        )
        cost = network.cost(shape)
        run = ladder.layouts[tier : None if experiment.scheme.trains_smaller_tiers else tier + 1]
        shortcut = fmean(kept / whole for kept, whole in zip(shape.stream, full.stream, strict=True) if kept)
        hidden = fmean(shape.hidden[block] / full.hidden[block] for block in range(shape.exits[-1]))
        plans.append(
            TierPlan(
                budget=budget,
                clients=experiment.client_tiers.count(tier),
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
                file_bytes=file_bytes(run[0]),
                training_bytes=training_bytes(run[0], images),
                bytes_per_round=round_bytes(run),
            )
        )
    return tuple(plans)


def budget_warnings(plans: tuple[TierPlan, ...], settings: Settings) -> list[str]:
    return [
        f"Tier {tier} is not matched to its budget: its {cost_name(settings)} are "
        f"{cost / target - 1:+.1%} off the target."
        for tier, plan in enumerate(plans)
        if not plan.matched
        for cost, target in [cost_and_target(plan, settings)]
    ]
