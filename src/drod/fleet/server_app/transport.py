"""The transport to clients in other processes, and the sending of their final models."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache

from drod._utils.display import Display
from drod.exchange.messages import GateRequest, NoisySumsRequest, Question, RoundRequest, SumsRequest
from drod.exchange.payload import prefixed, to_arrays
from drod.exchange.transport import Check, Instruction, Response, SecureSum, SecureTotal
from drod.fleet.server_app.dispatcher import Dispatcher, Incoming, Outgoing
from drod.fleet.server_app.secure import SecureSums
from drod.fleet.server_app.totals import Totals
from drod.fleet.wire import FinalModel
from drod.runs.model import Model
from drod.settings import Settings


class FleetTransport:
    """The `Transport` of a real or local fleet."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        totals: Totals,
        run: str,
        settings: Settings,
        display: Display,
        last_task: int | None = None,
    ) -> None:
        """A single run gives its `last_task`. Neither that nor its gate ends without a client's images."""
        self.run = run
        self._dispatcher = dispatcher
        self._totals = totals
        self._secure = SecureSums(dispatcher, totals, settings.privacy.min_clients, display)
        self._is_single_run = last_task is not None
        is_optional = settings.fleet.participation < 1 or settings.privacy.dropouts
        self._last_task = None if is_optional else last_task
        self._trained_in_last_task: set[str] = set()
        self._round = -1
        self._sums_in_round = 0

    def present(self) -> Collection[str]:
        return self._dispatcher.clients.connected.keys()

    def awaited(self, task: int) -> Collection[str]:
        return self._dispatcher.needed_in_last_task() if task == self._last_task else ()

    def each(
        self, label: str, instructions: Mapping[str, Instruction], check: Check, in_order: bool
    ) -> Iterator[tuple[tuple[str, ...], Response]]:
        # Clients of one tier share their payload, which is then converted once.
        payloads = {id(instruction.payload): instruction.payload for instruction in instructions.values()}
        arrays = {key: to_arrays(payload) for key, payload in payloads.items()}
        outgoing = {
            name: Outgoing(question, arrays[id(payload)], reply_bytes)
            for name, (question, payload, reply_bytes) in instructions.items()
        }
        needed = self._needed(instructions)
        replies = self._dispatcher.ask(
            label, outgoing, lambda name, reply: check(name, _as_response(reply)), needed
        )
        if in_order:
            arrived = dict(replies)
            replies = ((name, arrived.pop(name)) for name in instructions if name in arrived)
        for name, reply in replies:
            self._note_reply(name, instructions[name].question)
            yield (name,), _as_response(reply)

    def secure_totals(self, label: str, elapsed: int, sums: Sequence[SecureSum]) -> Iterator[SecureTotal]:
        tag = sums[0].tag if sums else ""
        stem = f"{self.run}-{elapsed}-{tag}" if tag else self._next_name(elapsed)
        named = {}
        for asked in sums:
            usual = stem if asked.tier is None else f"{stem}-{asked.tier}"
            named[self._totals.name_of_photos(usual, asked.tier) if asked.sent_once else usual] = asked
        needed = [name for asked in sums for name in self._needed(asked.instructions)]
        for asked, total in zip(sums, self._secure.totals(label, named, needed), strict=True):
            for name in asked.instructions.keys() - total.missed:
                self._note_reply(name, asked.instructions[name].question)
            if asked.sent_once and total.is_lost:
                self._dispatcher.on_total_lost(total.describe_loss())
            yield total

    def _needed(self, instructions: Mapping[str, Instruction]) -> list[str]:
        """The clients for whose images these are the last chance."""
        match next((instruction.question for instruction in instructions.values()), None):
            case SumsRequest(task=task) | NoisySumsRequest(task=task):
                awaited = set(self.awaited(task))
            case RoundRequest(kind="train", clock=clock) if clock.round == clock.rounds - 1:
                awaited = set(self.awaited(clock.task)) - self._trained_in_last_task
            case GateRequest() if self._is_single_run:
                awaited = set(self._dispatcher.needed_in_last_task())
            case _:
                awaited = set()
        return [name for name in instructions if name in awaited]

    def _note_reply(self, name: str, question: Question) -> None:
        if isinstance(question, RoundRequest) and (question.kind, question.clock.task) == (
            "train",
            self._last_task,
        ):
            self._trained_in_last_task.add(name)

    def _next_name(self, elapsed: int) -> str:
        """A resumed run repeats whole rounds, so each sum gets the name that it had."""
        self._totals.forget_before(elapsed)
        self._sums_in_round = self._sums_in_round + 1 if elapsed == self._round else 0
        self._round = elapsed
        return f"{self.run}-{elapsed}-{self._sums_in_round}"


def send_final_models(
    dispatcher: Dispatcher, model: Model, tiers: Mapping[str, int], await_absent: bool
) -> set[str]:
    """Send each client in `tiers` its tier of `model`, and return those that confirm it.

    The last checkpoint must be on disk, because a client exits once it has its model.
    """
    final = cache(lambda tier: Outgoing(FinalModel(), prefixed("model", model.tier_arrays(tier))))
    return dispatcher.deliver({name: final(tier) for name, tier in tiers.items()}, await_absent)


def _as_response(reply: Incoming) -> Response:
    return Response(reply.arrays, reply.result.examples, reply.result.loss)
