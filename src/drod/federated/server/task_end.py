"""After a task's last round: BatchNorm statistics, then the continual method's own work."""

from collections.abc import Iterator
from dataclasses import replace

from drod.federated.server.exchange import Exchange
from drod.federated.server.state import ServerState
from drod.methods.continual import TaskEnd
from drod.methods.experiment import Experiment
from drod.nn.merge import Update, merge
from drod.nn.model import GlobalModel
from drod.nn.tensors import Tensors, prefixed


def end_task(experiment: Experiment, state: ServerState, exchange: Exchange) -> None:
    model, scheme, continual = state.model, experiment.scheme, experiment.continual
    for index in range(len(model.tiers)):
        # Unless larger clients run it, a tier with no client of its own would have no statistics at all.
        never_run = index not in experiment.client_tiers and not scheme.trains_smaller_tiers
        if scheme.recalibrates() or experiment.settings.train.recalibrate or never_run:
            model = recalibrate(model, index, exchange)
    model = replace(model, tiers=tuple(replace(tier, correction=None) for tier in model.tiers))

    def ask(tier: int | None, question: Tensors) -> Iterator[Update]:
        def payload(index: int) -> Tensors:
            return model.tier_model(index).to_tensors() | prefixed("question", question)

        for request, reply in exchange.send("answer", exchange.able_to_run(tier), model, payload):
            yield Update(reply.tensors, reply.examples, model.tiers[request.tier].selection)

    task = TaskEnd(model, state.companions, exchange.classes, ask, exchange.record.figures)
    continual.end_task(task)
    if continual.buffer == "balanced":
        list(exchange.send("close", exchange.able_to_run(None), model, lambda _: {}))
    state.model, state.companions = task.model, task.companions
    state.previous = task.model if continual.distils else None


def recalibrate(model: GlobalModel, index: int, exchange: Exchange) -> GlobalModel:
    """`model` with one tier's BatchNorm statistics measured afresh by the clients that can run it."""
    tier = model.tiers[index]
    if not tier.statistics:
        return model
    payload = prefixed("weights", tier.selection.extract(model.weights))
    replies = exchange.send("recalibrate", exchange.able_to_run(index), model, lambda _: payload)
    statistics = merge(tier.statistics, (Update(reply.tensors, reply.examples) for _, reply in replies))
    return model.with_tier(index, replace(tier, statistics=statistics))
