"""The round loop's transport, and scoring, with clients on other machines."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from drod._utils.display import Display
from drod.federated.evaluation import Counts, Score
from drod.federated.messages import Reply, Request
from drod.federated.server import RoundRecord, Schedule
from drod.federated.server.checks import reply_fault
from drod.fleet.coordinator.dispatcher import Answer, Check, Dispatcher, Order
from drod.fleet.wire import CURRENT_CLASSES, Scoring, Work
from drod.methods.experiment import Experiment
from drod.nn.tensors import Tensors, byte_count
from drod.runs.checkpoint import RunState
from drod.runs.simulate.training import warn_once

_LARGEST_COUNT = 10**9


class RemoteClients:
    def __init__(
        self, dispatcher: Dispatcher, experiment: Experiment, state: RunState, display: Display
    ) -> None:
        self._dispatcher, self._experiment, self._state, self._display = (
            dispatcher,
            experiment,
            state,
            display,
        )
        self._round, self._step = -1, 0

    def __call__(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Reply]]:
        """A `Transport` that leaves out the clients which were away, late or rejected."""
        asked = {self._experiment.client_names[request.client]: request for request in requests}
        if not asked:
            return
        clock, model = next(iter(asked.values())).clock, self._state.server.model
        self._round, self._step = clock.elapsed, self._step + 1 if clock.elapsed == self._round else 0
        shared: dict[int, Tensors] = {}
        orders = {}
        for name, request in asked.items():
            tensors = request.tensors | {CURRENT_CLASSES: request.classes.current}
            orders[name] = Order(self._work(request), shared.setdefault(id(request.tensors), tensors))

        def check(name: str, answer: Answer) -> str | None:
            request = asked[name]
            layout = model.ladder.layouts[request.tier]
            reply = _reply(answer, torch.device("cpu"))
            return reply_fault(request, reply, layout, self._experiment.continual)

        answers = self._exchange(str(clock), orders, check)
        for name, request in asked.items():
            if name in answers:
                yield request, _reply(answers.pop(name), model.device)

    def score(self, record: RoundRecord) -> list[Score]:
        """Each tier, on the held-out images of the clients that can run it."""
        server, members = self._state.server, self._experiment.settings.fleet.members()
        seen = Schedule(self._state.ledger.tasks, rounds=1).seen(server.task - 1)
        shapes = {"by_task": (server.task, 3), "by_class": (seen, 2)}
        scores = []
        for tier in range(len(server.model.tiers)):
            order = Order(Scoring(tier=tier, tasks=server.task), server.model.tier_model(tier).to_tensors())
            answers = self._exchange(
                f"scoring task {server.task}",
                {name: order for name, own in members.items() if own <= tier},
                lambda _, answer: _counts_fault(answer.tensors, shapes),
            )
            total = {part: np.zeros(shape, np.int64) for part, shape in shapes.items()}
            for name, answer in answers.items():
                total = {part: counts + answer.tensors[part].numpy() for part, counts in total.items()}
                record.received[members[name]] += byte_count(order.tensors)
                record.sent[members[name]] += byte_count(answer.tensors)
            if not total["by_class"].any():
                warning = (
                    f"Some scores of tier {tier} are missing: no client that can run it had images for them."
                )
                warn_once(self._state.ledger, [warning], self._display)
            scores.append(Counts(**total).score())
        return scores

    def _exchange(self, occasion: str, orders: dict[str, Order], check: Check) -> dict[str, Answer]:
        answers = self._dispatcher.exchange(occasion, orders, check)
        missing = (name for name in orders if name not in answers)
        warnings = (f"Client {name} missed some rounds: it was away, late or rejected." for name in missing)
        warn_once(self._state.ledger, warnings, self._display)
        return answers

    def _work(self, request: Request) -> Work:
        return Work(
            kind=request.kind,
            clock=request.clock,
            step=self._step,
            old_classes=request.classes.old,
            seen_classes=request.classes.seen,
            tier=request.tier,
            threshold=request.threshold,
        )


def _reply(answer: Answer, device: torch.device) -> Reply:
    tensors = {name: tensor.to(device) for name, tensor in answer.tensors.items()}
    return Reply(answer.done.examples, tensors, answer.done.loss)


def _counts_fault(tensors: Tensors, shapes: dict[str, tuple[int, int]]) -> str | None:
    found = {name: (tuple(counts.shape), counts.dtype) for name, counts in tensors.items()}
    if found != {name: (shape, torch.int64) for name, shape in shapes.items()}:
        return "has counts of the wrong shape"
    if any(((part < 0) | (part > part[:, :1]) | (part > _LARGEST_COUNT)).any() for part in tensors.values()):
        return "has impossible counts"
    return None
