"""The requests of one round, from the choice of their recipients to the checked replies."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from drod._utils.seeds import generator
from drod.exchange.messages import Kind, RoundRequest
from drod.exchange.query import Query
from drod.exchange.rounds import Exchange, RoundRecord
from drod.exchange.transport import Instruction, Response, SecureTotal
from drod.methods.clock import Classes, Clock
from drod.methods.experiment import Experiment
from drod.nn.ladder import Ladder
from drod.nn.model import GlobalModel
from drod.nn.tensors import Tensors
from drod.privacy.fixed_point import Form
from drod.trained.compression import compress_weights, decompress_reply
from drod.trained.messages import Reply, Request, to_tensors
from drod.trained.rounds.checks import check_reply, compressed_reply_fault, reply_fault
from drod.trained.summation import Pool

Recipients = Iterable[tuple[int, int]]
"""Clients, each with the tier whose model it is to get."""


class Round:
    def __init__(self, experiment: Experiment, exchange: Exchange, clock: Clock, classes: Classes) -> None:
        self.clock = clock
        self.classes = classes
        self.record = exchange.begin_round(clock)
        self._experiment = experiment
        self._exchange = exchange
        self._tiers = experiment.client_tiers
        self._requests_sent = 0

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

    def send(
        self, kind: Kind, recipients: Recipients, model: GlobalModel, payload: Callable[[int], Tensors]
    ) -> Iterator[tuple[Request, Reply]]:
        """Send each recipient `payload(tier)`, and yield the checked replies of those that had images.

        A reply may be the total of several clients of one tier.
        """
        exact = cache(payload)
        is_compressed = self._experiment.settings.fleet.compression
        as_sent = cache(lambda tier: compress_weights(exact(tier))) if is_compressed else exact
        query = self._query(kind, recipients, model, as_sent)
        if not query.instructions:
            return
        self._requests_sent += 1
        # The end of a task has no reply to add up.
        for part in self._exchange.each(query) if kind == "close" else self._exchange.total(query):
            request = query.requests[part.tier]
            reply = part.reply
            if is_compressed:
                request = replace(request, tensors=exact(request.tier))
                reply = decompress_reply(reply, request)
            if reply.examples:
                check_reply(request, reply, " or ".join(part.clients))
                yield request, reply

    def _query(
        self, kind: Kind, recipients: Recipients, model: GlobalModel, payload: Callable[[int], Tensors]
    ) -> "_RoundQuery":
        requests: dict[int, Request] = {}
        instructions = {}
        current = tuple(self.classes.current.nonzero().flatten().tolist())
        for client, tier in recipients:
            threshold = model.tiers[tier].selection.threshold
            request = Request(kind, client, self.clock, self.classes, tier, payload(tier), threshold)
            requests.setdefault(self._tiers[client], request)
            question = RoundRequest(
                kind=kind,
                clock=self.clock,
                step=self._requests_sent,
                old_classes=self.classes.old,
                seen_classes=self.classes.seen,
                current_classes=current,
                tier=tier,
                threshold=threshold,
            )
            instructions[self._experiment.client_names[client]] = Instruction(question, request.tensors)
        return _RoundQuery(
            str(self.clock), instructions, requests, self._experiment, model.ladder, self.record
        )


@dataclass
class _RoundQuery(Query[Reply]):
    in_order = True

    label: str
    instructions: Mapping[str, Instruction]
    requests: Mapping[int, Request]
    """By the tier of the clients that get it."""
    experiment: Experiment
    ladder: Ladder
    record: RoundRecord
    _pools: dict[int, Pool] = field(default_factory=dict)

    def read(self, tier: int, response: Response) -> Reply:
        device = self.requests[tier].classes.current.device
        return Reply(response.examples, to_tensors(response.payload, device), response.loss)

    def read_total(self, tier: int, total: SecureTotal) -> Reply:
        return self._pool(tier).reply(total.arrays)

    def fault(self, tier: int, reply: Reply) -> str | None:
        request = self.requests[tier]
        find_fault = compressed_reply_fault if self.experiment.settings.fleet.compression else reply_fault
        return find_fault(request, reply, self.ladder.layouts[request.tier], self.experiment.continual)

    def form(self, tier: int) -> Form:
        return self._pool(tier).form()

    def on_unopened(self, tier: int | None, total: SecureTotal) -> None:
        self.record.warnings.append(
            f"Some totals of tier {tier} were not opened, and their clients' work was left out: too "
            "few had images and stayed to the end. See privacy.min_clients."
        )

    def _pool(self, tier: int) -> Pool:
        if tier not in self._pools:
            self._pools[tier] = Pool(self.requests[tier], self.experiment, self.ladder)
        return self._pools[tier]
