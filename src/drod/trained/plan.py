"""Each tier's shape and cost, and how far that is from its budget."""

from statistics import fmean

import numpy as np
import torch

from drod._utils.display import Display
from drod._utils.files import as_path
from drod._utils.machine import median_milliseconds
from drod.methods.experiment import Experiment, assemble
from drod.methods.geometry import allowance_at
from drod.nn.backbones import Layout
from drod.nn.ladder import Ladder
from drod.nn.model import TierModel
from drod.nn.pretrained.source import check_network
from drod.nn.shape import TOLERANCE
from drod.results.labels import cost_and_target, cost_name
from drod.results.schema import TierPlan
from drod.settings import Settings
from drod.trained.compression import saved_bytes
from drod.trained.export import Classifier
from drod.trained.growth import grown_ladder
from drod.trained.limits import meet_limits
from drod.trained.memory import (
    LIBRARY_BYTES,
    file_bytes,
    process_bytes,
    round_bytes,
    run_bytes,
    training_bytes,
)
from drod.trained.model import read_model


def plan_tiers(settings: Settings, classes: int, display: Display, latency: bool) -> tuple[TierPlan, ...]:
    check_network(settings.model)
    if settings.data.extends:
        experiment = assemble(settings)
        ladder = grown_ladder(read_model(as_path(settings.data.extends)).model.ladder, classes)
    else:
        experiment = assemble(meet_limits(settings, classes) if settings.fleet.limits else settings)
        ladder = experiment.ladder(classes)
    plans = describe_tiers(ladder, experiment)
    if not latency:
        return plans
    return tuple(
        plan.model_copy(update={"latency_ms": _latency(layout, settings.data.image_size)})
        for plan, layout in zip(plans, ladder.layouts, strict=True)
    )


def simulation_bytes(settings: Settings, cores: int) -> int:
    experiment = assemble(settings)
    largest = experiment.ladder(classes=2).layouts[0]
    images = sum(experiment.buffer_slots)
    return LIBRARY_BYTES + run_bytes(experiment, largest, cores, settings.train.batch, images)


def describe_tiers(ladder: Ladder, experiment: Experiment) -> tuple[TierPlan, ...]:
    settings = experiment.settings
    network = ladder.network
    full = ladder.network.full
    images = experiment.step_images(largest_shard=settings.train.batch)
    plans = []
    for tier, (budget, shape) in enumerate(zip(settings.fleet.budgets, ladder.shapes, strict=True)):
        allowance = allowance_at(shape.side, network, budget, settings.method, full, shape.exits)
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
                side=shape.side or None,
                shortcut_ratio=shortcut,
                branch_ratio=hidden / shortcut,
                file_bytes=file_bytes(run[0], settings.calibrates),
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


def _latency(layout: Layout, image_size: int) -> float:
    """Milliseconds for one image, with PyTorch in float32 on one CPU thread."""
    model = Classifier(TierModel(layout, layout.initial_weights(seed=0), layout.initial_statistics()))
    image = np.full((1, 3, image_size, image_size), 0.5, np.float32)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return median_milliseconds(lambda: model.outputs(image))
    finally:
        torch.set_num_threads(threads)
