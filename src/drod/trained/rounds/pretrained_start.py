"""Before the first round from pretrained weights: fit the network to the clients' images, from totals."""

from dataclasses import replace

from drod.methods.experiment import Experiment
from drod.nn.merge import Update, merge
from drod.nn.model import GlobalModel, TierModel
from drod.nn.pretrained.channel_order import sorted_by
from drod.nn.pretrained.survey import empty_survey, with_own_moments
from drod.nn.tensors import under
from drod.trained.rounds.round import Round
from drod.trained.rounds.state import ServerState
from drod.trained.rounds.task_end import recalibrate


def fit_to_clients(experiment: Experiment, state: ServerState, this_round: Round) -> None:
    model = state.model
    is_whole = model.ladder.shapes[0] == model.ladder.network.full
    if not is_whole:  # pretrained statistics do not describe a slice
        model = recalibrate(model, 0, this_round)
    model = _surveyed(model, this_round, experiment.settings.model.reorder)
    if is_whole and experiment.continual.imitates_start:
        state.previous = model
    for tier in range(len(model.tiers)):
        model = recalibrate(model, tier, this_round)
    state.model = model


def _surveyed(model: GlobalModel, this_round: Round, reorder: bool) -> GlobalModel:
    """Tier 0 keeps its function. Only its clients hold every channel, so without them nothing changes."""
    largest = TierModel(model.ladder.layouts[0], model.weights, model.tiers[0].statistics)
    payload = largest.to_tensors()
    replies = this_round.send("survey", this_round.able_to_run(0), model, lambda _: payload)
    if not (surveys := [Update(reply.tensors, reply.examples) for _, reply in replies]):
        return model
    zeros = {name: tensor.to(model.device) for name, tensor in empty_survey(largest.layout).items()}
    mean = merge(zeros, surveys)
    largest = with_own_moments(largest, under("moments", mean))
    if reorder:
        largest = sorted_by(largest, under("use", mean))
    tier = replace(model.tiers[0], statistics=largest.statistics)
    return replace(model, weights=largest.weights).with_tier(0, tier)
