"""The round loop's transport to clients on other machines, which also score and get the final model."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache

import numpy as np

from drod._utils.display import Display
from drod.federated.evaluation import Counts, Score
from drod.federated.messages import Reply, Request
from drod.federated.server import RoundRecord, Schedule
from drod.federated.server.checks import reply_fault
from drod.fleet.server_app.dispatcher import Check, Dispatcher, Instruction, Response
from drod.fleet.tensors import to_arrays, to_tensors
from drod.fleet.wire import CURRENT_CLASSES, Arrays, FinalModel, RoundRequest, ScoreRequest
from drod.nn.model import GlobalModel
from drod.nn.tensors import byte_count
from drod.runs.client_source import Run

_LARGEST_COUNT = 10**9


class RemoteTransport:
    def __init__(self, dispatcher: Dispatcher, run: Run, display: Display) -> None:
        self._dispatcher, self._display = dispatcher, display
        self._experiment, self._state = run.experiment, run.state
        self._round, self._step = -1, 0

    def __call__(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Reply]]:
        """A `Transport` that leaves out the clients which were away, late or rejected."""
        asked = {self._experiment.client_names[request.client]: request for request in requests}
        if not asked:
            return
        clock, model = next(iter(asked.values())).clock, self._state.server.model
        self._round, self._step = clock.elapsed, self._step + 1 if clock.elapsed == self._round else 0
        shared: dict[int, Arrays] = {}
        instructions = {}
        for name, request in asked.items():
            if (key := id(request.tensors)) not in shared:
                shared[key] = to_arrays(request.tensors | {CURRENT_CLASSES: request.classes.current})
            instructions[name] = Instruction(self._to_message(request), shared[key])

        def check(name: str, response: Response) -> str | None:
            layout = model.ladder.layouts[asked[name].tier]
            return reply_fault(asked[name], _to_reply(response, "cpu"), layout, self._experiment.continual)

        responses = self._exchange(str(clock), instructions, check)
        for name, request in asked.items():
            if name in responses:
                yield request, _to_reply(responses.pop(name), str(model.device))

    def score(self, record: RoundRecord) -> list[Score]:
        """Score each tier on the held-out images of the clients that can run it."""
        server, tiers = self._state.server, self._experiment.settings.fleet.members()
        seen = Schedule(self._state.history.tasks, rounds=1).seen(server.task - 1)
        shapes = {"by_task": (server.task, 3), "by_class": (seen, 2)}
        scores = []
        for tier in range(len(server.model.tiers)):
            tensors = server.model.tier_model(tier).to_tensors()
            instruction = Instruction(ScoreRequest(tier=tier, tasks=server.task), to_arrays(tensors))
            responses = self._exchange(
                f"scoring task {server.task}",
                {name: instruction for name, own in tiers.items() if own <= tier},
                lambda _, response: _counts_fault(response.arrays, shapes),
            )
            total = {part: np.zeros(shape, np.int64) for part, shape in shapes.items()}
            for name, (_, arrays) in responses.items():
                total = {part: counts + arrays[part] for part, counts in total.items()}
                record.received[tiers[name]] += byte_count(tensors)
                record.sent[tiers[name]] += sum(counts.nbytes for counts in arrays.values())
            if not total["by_class"].any():
                warning = (
                    f"Some scores of tier {tier} are missing: no client that can run it had images for them."
                )
                self._state.history.warn_once([warning], self._display)
            scores.append(Counts(**total).score())
        return scores

    def _exchange(
        self, label: str, instructions: dict[str, Instruction], check: Check
    ) -> dict[str, Response]:
        responses = self._dispatcher.exchange(label, instructions, check)
        missing = (name for name in instructions if name not in responses)
        warnings = (f"Client {name} missed some rounds: it was away, late or rejected." for name in missing)
        self._state.history.warn_once(warnings, self._display)
        return responses

    def _to_message(self, request: Request) -> RoundRequest:
        return RoundRequest(
            kind=request.kind,
            clock=request.clock,
            step=self._step,
            old_classes=request.classes.old,
            seen_classes=request.classes.seen,
            tier=request.tier,
            threshold=request.threshold,
        )


def send_final_models(
    dispatcher: Dispatcher, model: GlobalModel, tiers: Mapping[str, int], await_absent: bool
) -> set[str]:
    """Send each client in `tiers` its tier, and return those that confirm it.

    The last checkpoint must be on disk, because a client exits once it has its model.
    """
    final = cache(lambda tier: Instruction(FinalModel(), to_arrays(model.tier_model(tier).to_tensors())))
    return dispatcher.deliver({name: final(tier) for name, tier in tiers.items()}, await_absent)


def _to_reply(response: Response, device: str) -> Reply:
    return Reply(response.result.examples, to_tensors(response.arrays, device), response.result.loss)


def _counts_fault(arrays: Arrays, shapes: dict[str, tuple[int, int]]) -> str | None:
    found = {name: (counts.shape, counts.dtype.name) for name, counts in arrays.items()}
    if found != {name: (shape, "int64") for name, shape in shapes.items()}:
        return "has counts of the wrong shape"
    if any(((part < 0) | (part > part[:, :1]) | (part > _LARGEST_COUNT)).any() for part in arrays.values()):
        return "has impossible counts"
    return None
