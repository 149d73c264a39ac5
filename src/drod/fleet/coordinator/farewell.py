"""Hands each client its final tier."""

from collections.abc import Iterable
from functools import cache

from drod.fleet.coordinator.dispatcher import Dispatcher, Order
from drod.fleet.wire import Farewell
from drod.methods.experiment import Experiment
from drod.nn.model import GlobalModel


def deliver_tiers(
    dispatcher: Dispatcher,
    experiment: Experiment,
    model: GlobalModel,
    names: Iterable[str],
    await_absent: bool,
) -> set[str]:
    """Returns those that have it. The last checkpoint must be on disk, for a client then leaves."""
    tiers = experiment.settings.fleet.members()
    order = cache(lambda tier: Order(Farewell(), model.tier_model(tier).to_tensors()))
    return dispatcher.deliver({name: order(tiers[name]) for name in names}, await_absent)
