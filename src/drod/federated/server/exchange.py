"""The clients as the server sees them during one round: who they are, and the traffic with them."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache

from drod._utils.seeds import generator
from drod.federated.messages import Kind, Reply, Request, Transport
from drod.federated.server.checks import check_reply
from drod.federated.server.record import RoundRecord
from drod.methods.clock import Clock
from drod.methods.continual import Classes
from drod.methods.experiment import Experiment
from drod.nn.model import GlobalModel
from drod.nn.tensors import Tensors, byte_count

Recipients = Iterable[tuple[int, int]]
"""Clients, each with the tier whose model it is to get."""


class Fleet:
    def __init__(self, experiment: Experiment, transport: Transport, clock: Clock, classes: Classes) -> None:
        self._experiment, self._transport, self._tiers = experiment, transport, experiment.client_tiers
        self.clock, self.classes = clock, classes
        tier_count = len(experiment.settings.fleet.budgets)
        self.record = RoundRecord(clock, sent=[0] * tier_count, received=[0] * tier_count)

    def participants(self) -> Recipients:
        settings = self._experiment.settings
        rng = generator(settings.seed, "participants", self.clock.task, self.clock.round)
        chosen = rng.choice(len(self._tiers), settings.fleet.participants(), replace=False)
        return [(client, self._tiers[client]) for client in sorted(chosen.tolist())]

    def able_to_run(self, tier: int | None) -> Recipients:
        """Each client that can afford `tier`; or, given None, every client at its own tier."""
        if tier is None:
            return list(enumerate(self._tiers))
        return [(client, tier) for client, own in enumerate(self._tiers) if own <= tier]

    def exchange(
        self, kind: Kind, recipients: Recipients, model: GlobalModel, parcel: Callable[[int], Tensors]
    ) -> Iterator[tuple[Request, Reply]]:
        """Send each recipient its tier's parcel, and yield the checked replies of those that had data."""
        parcel = cache(parcel)
        requests = (
            Request(
                kind,
                client,
                self.clock,
                self.classes,
                tier,
                parcel(tier),
                model.tiers[tier].selection.threshold,
            )
            for client, tier in recipients
        )
        for request, reply in self._transport(requests):
            self.record.received[self._tiers[request.client]] += byte_count(request.tensors)
            self.record.sent[self._tiers[request.client]] += byte_count(reply.tensors)
            if reply.examples:
                check_reply(request, reply, self._experiment.client_names[request.client])
                yield request, reply
