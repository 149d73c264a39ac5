"""Each tier's shape and cost, and how far that is from its budget."""

from statistics import fmean

from drod.federated.compression import saved_bytes
from drod.federated.memory import file_bytes, process_bytes, round_bytes, training_bytes
from drod.methods.experiment import Experiment
from drod.methods.geometry import TOLERANCE, Allowance
from drod.nn.ladder import Ladder
from drod.results.labels import cost_and_target, cost_name
from drod.results.schema import TierPlan
from drod.settings import Settings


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
        saved = saved_bytes(run[0].sizes.values()) if settings.fleet.compression else 0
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
                process_bytes=process_bytes(experiment, run[0], tier),
                bytes_per_round=round_bytes(run) - saved,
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
