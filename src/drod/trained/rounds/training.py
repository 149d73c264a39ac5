"""One round of training on the server: send each client its slice, and merge what comes back."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import torch

from drod._utils.errors import DrodError
from drod.methods.client_rules.extras import Extras, padded, still_valid
from drod.methods.experiment import Experiment
from drod.methods.named import Named, check_like
from drod.methods.server_rules import ServerRule
from drod.nn.backbones import CLASSES
from drod.nn.merge import Merge, Update
from drod.nn.slicing import Selection
from drod.nn.tensors import Tensors, all_finite, prefixed, under
from drod.trained.messages import Reply, Request
from drod.trained.rounds.checks import check_companions, checked_weights
from drod.trained.rounds.round import Round
from drod.trained.rounds.state import ServerState


def train_round(experiment: Experiment, rule: ServerRule, state: ServerState, this_round: Round) -> None:
    """Replace `state.model` with the next global model, and fill in the round's record."""
    model = state.model
    scheme = experiment.scheme
    record = this_round.record
    statistics = [Merge(tier.statistics) for tier in model.tiers]
    trained_tiers = set()
    check_companions(state.companions, model.weights)
    shared = SharedTensors(experiment, state)

    def payload(tier: int) -> Tensors:
        return _payload(experiment, state, tier) | shared.payload(tier)

    def updates() -> Iterator[Update]:
        for request, reply in this_round.send("train", this_round.participants(), model, payload):
            weight = reply.examples if scheme.weighs_by_examples else reply.clients
            for index in experiment.tiers_run_by(request.tier):
                share = float(reply.shares.get(part := f"statistics/{index}", 1))
                statistics[index].add(Update(under(part, reply.tensors), weight * share))
            trained_tiers.add(request.tier)
            record.clients += reply.clients
            record.examples += reply.examples
            record.loss_sum = (record.loss_sum or 0.0) + reply.examples * reply.loss
            shared.add(request.tier, under("shared", reply.tensors), reply.clients)
            yield _as_update(request, reply, weight, model.tiers[request.tier].selection)

    state.memory = Named(state.memory, "memory", "It starts empty, so use `get` or `in`.")
    weights = rule.aggregate(model.weights, updates(), this_round.clock, state.memory)
    weights = checked_weights(weights, model.weights, experiment.settings.method.server, this_round.clock)
    tiers = (
        replace(tier, statistics=merged.result())
        for tier, merged in zip(model.tiers, statistics, strict=True)
    )
    state.model = replace(model, weights=weights, tiers=tuple(tiers))
    state.shared = shared.result()
    if not trained_tiers:
        record.warnings.append("In some rounds no client that took part had data, so nothing changed.")
    elif 0 not in trained_tiers:
        record.warnings.append(
            "In some rounds no client of tier 0 trained, so the weights that only it holds stood still."
        )


def _payload(experiment: Experiment, state: ServerState, tier: int) -> Tensors:
    """The tensors for a client of `tier`. It never gets more than its own slice."""
    selection = state.model.tiers[tier].selection
    tensors = prefixed("weights", selection.extract(state.model.weights))
    for index in experiment.tiers_run_by(tier):
        tensors |= prefixed(f"statistics/{index}", state.model.tiers[index].statistics)
    for name, companion in state.companions.items():
        held = (key for key in selection.layout.axes if key in companion)
        tensors |= {f"companions/{name}/{key}": companion[key][selection.index(key)] for key in held}
    # A slice of the pretrained network has nothing to teach.
    if state.previous and (tier == 0 or not experiment.continual.imitates_start):
        tensors |= prefixed("teacher", state.previous.tier_model(tier).to_tensors())
    return tensors


def _as_update(request: Request, reply: Reply, weight: int, selection: Selection) -> Update:
    masks = selection.masks(under("weights", request.tensors))
    if (owned := (reply.tensors | reply.shares).get("owned")) is not None:
        for name, size in selection.layout.sizes.items():
            if selection.layout.axes[name][0] == CLASSES:
                masks[name] = masks.get(name, True) * owned.view(-1, *[1] * (len(size) - 1))
    return Update(under("weights", reply.tensors), weight, selection, masks)


class SharedTensors:
    """For one round. Rules see only means, never one client's tensors."""

    def __init__(self, experiment: Experiment, state: ServerState) -> None:
        self._experiment = experiment
        self._rules = experiment.client_rules
        self._tiers = state.model.tiers
        self._extras = extras = Extras(self._rules, "sends", state.model.ladder.layouts)
        stored = still_valid(state.shared, self._rules, is_new_task=state.round == 0)
        self._old = padded(stored, extras.whole.sizes, state.model.device)
        # From zero, so that entries which all clients send as zero come out as exactly that.
        self._merge = Merge({name: torch.zeros_like(old) for name, old in self._old.items()})
        self._selection = cache(
            lambda tier: extras.selection(experiment.tiers_run_by(tier), self._tiers[tier].selection.channels)
        )

    def payload(self, tier: int) -> Tensors:
        """What to add to the request of a client of `tier`."""
        tensors = prefixed("shared", self._selection(tier).take(self._old))
        if any(rule.keeps for rule in self._rules.values()):
            tensors |= prefixed("channels", self._tiers[tier].selection.channels)
        return tensors

    def add(self, tier: int, tensors: Tensors, clients: int) -> None:
        """`tensors` are the `shared/` part of a reply that stands for so many `clients` of `tier`."""
        self._merge.add(Update(tensors, clients, self._selection(tier)))

    def result(self) -> Tensors:
        """The next `ServerState.shared`."""
        means = self._merge.result()
        shares = {}
        shared: Tensors = {}
        for name, holders in self._holders().items():
            senders = self._merge.totals(name)
            means[name] = means[name].where(senders > 0, self._old[name]).contiguous()
            shares[name] = (senders / holders.clamp(min=1)).contiguous()
        for role, rule in self._rules.items():
            label = f"The result of {type(rule).__name__}.combine"
            for tier in self._extras.tiers(role, range(len(self._tiers))) if rule.sends else ():
                arguments = [self._extras.unpack(role, tier, part) for part in (means, self._old, shares)]
                check_like(arguments[0], combined := rule.combine(*arguments), label)
                shared |= self._extras.pack(role, tier, combined)
            if not all_finite(shared):
                raise DrodError(f"{label} is not finite. Does it divide by zero?")
        return {name: tensor.contiguous() for name, tensor in shared.items()}

    def _holders(self) -> Tensors:
        """For each entry, how many of the fleet's clients hold it."""
        holders = {name: torch.zeros_like(old) for name, old in self._old.items()}
        for tier, clients in Counter(self._experiment.client_tiers).items():
            selection = self._selection(tier)
            for name in selection.layout.axes:
                holders[name][selection.index(name)] += clients
        return holders
