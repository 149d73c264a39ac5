"""Exchanges with the clients, each under a deadline and a quorum."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod.fleet.coordinator.members import Arrival, Members, Stage
from drod.fleet.coordinator.patience import Patience
from drod.fleet.link import Link
from drod.fleet.wire import BadParcel, Census, Done, Letter, Plan, to_body
from drod.methods.experiment import Experiment
from drod.nn.tensors import Tensors

_SECONDS_BEFORE_SAYING_WHO = 15


class Order(NamedTuple):
    letter: Letter
    tensors: Tensors


class Answer(NamedTuple):
    done: Done
    tensors: Tensors


Check = Callable[[str, Answer], str | None]
"""From a client's name and its answer, to what is wrong with that."""


@dataclass
class _Exchange:
    occasion: str
    orders: Mapping[str, Order]
    check: Check
    tickets: dict[str, str] = field(default_factory=dict)
    answers: dict[str, Answer] = field(default_factory=dict)
    rejected: list[str] = field(default_factory=list)
    bodies: dict[int, bytes] = field(default_factory=dict)
    """Clients of one tier share their tensors, which are then serialised once."""

    def open(self) -> list[str]:
        return [name for name in self.orders if name not in self.answers and name not in self.rejected]


class Dispatcher:
    def __init__(self, link: Link, experiment: Experiment, patience: Patience, display: Display) -> None:
        self._link, self._patience, self._display = link, patience, display
        self._members = Members(link, experiment, display)

    def gather(self) -> list[Census]:
        """Wait for every client to join; or, past the deadline, for the quorum."""
        members, wait = self._members, _Wait(self._link, self._patience, self._display)
        while True:
            members.poll()
            joined = members.at(Stage.COUNTED, Stage.READY)
            absent = [name for name in members.expected() if name not in joined]
            if len(joined) >= self._quorum() and (not absent or wait.is_overdue()):
                if absent:
                    self._display.warn(f"Starting without {listing(absent)}, which can join later.")
                return [members.censuses[name] for name in self.expected() if name in members.censuses]
            wait.pause(members.last_event, absent, is_quorate=len(joined) >= self._quorum())

    def announce(self, plan: Plan) -> None:
        self._members.plan = plan

    def expected(self) -> list[str]:
        return self._members.expected()

    def exchange(self, occasion: str, orders: Mapping[str, Order], check: Check) -> dict[str, Answer]:
        """The answers that came in time and passed `check`. `occasion` names the exchange in warnings.

        A client is not waited for if it is away, or still at an earlier order. Those that were not asked
        count towards the quorum, so that a tier with a single client cannot hold up the rest.
        """
        members, wait = self._members, _Wait(self._link, self._patience, self._display)
        exchange = _Exchange(occasion, orders, check)
        while unanswered := self._advance(exchange):
            bystanders = members.at(Stage.COUNTED, Stage.READY) - orders.keys()
            is_quorate = len(exchange.answers) + len(bystanders) >= self._quorum()
            working = [name for name in unanswered if self._is_working(name, exchange)]
            if is_quorate and (not working or wait.is_overdue()):
                if working:
                    self._display.warn(
                        f"Going on without {listing(working)}, past the deadline in {occasion}."
                    )
                for name in working:
                    members.present[name].has_missed_deadline = True
                break
            wait.pause(members.last_event, working if is_quorate else unanswered, is_quorate)
            self._require_enough(exchange)
        self._require_enough(exchange)
        return exchange.answers

    def deliver(self, orders: Mapping[str, Order], await_absent: bool) -> set[str]:
        """Those that confirmed their order within the deadline. No quorum is needed."""
        members, wait = self._members, _Wait(self._link, self._patience, self._display)
        exchange = _Exchange("the farewell", orders, lambda name, answer: None)
        while unanswered := self._advance(exchange):
            reachable = members.present.keys() - members.at(Stage.DISMISSED)
            awaited = [name for name in unanswered if await_absent or name in reachable]
            if not awaited or wait.is_overdue():
                break
            wait.pause(members.last_event, awaited, is_quorate=True)
        return set(exchange.answers)

    def _advance(self, exchange: _Exchange) -> list[str]:
        """Take in what has come, and send what can be sent. Returns those that have yet to answer."""
        for arrival in self._members.poll():
            self._judge(arrival, exchange)
        for name in (unanswered := exchange.open()):
            member, (letter, tensors) = self._members.present.get(name), exchange.orders[name]
            if member and member.stage is Stage.READY and member.awaited is None:
                if id(tensors) not in exchange.bodies:
                    exchange.bodies[id(tensors)] = to_body(tensors)
                exchange.tickets[name] = self._members.send(
                    name, letter, tensors, exchange.bodies[id(tensors)]
                )
        return unanswered

    def _judge(self, arrival: Arrival, exchange: _Exchange) -> None:
        name, content, fault = arrival.name, arrival.content, None
        if arrival.ticket != exchange.tickets.get(name):
            self._display.warn(f"Rejected a reply of client {name}, which is stale: it missed its deadline.")
            return
        if isinstance(content, BadParcel):
            fault = str(content)
        elif not isinstance(content.letter, Done):
            fault = "is of the wrong kind"
        elif not (fault := exchange.check(name, answer := Answer(content.letter, content.tensors))):
            exchange.answers[name] = answer
            return
        exchange.rejected.append(name)
        self._display.warn(f"Rejected the reply of client {name} in {exchange.occasion}, which {fault}.")

    def _is_working(self, name: str, exchange: _Exchange) -> bool:
        """On this order, or on joining, for which it gets one deadline."""
        if (member := self._members.present.get(name)) is None or member.stage is Stage.DISMISSED:
            return False
        if member.stage is Stage.READY:
            return member.awaited == exchange.tickets.get(name)
        return not member.has_missed_deadline

    def _quorum(self) -> int:
        # Rounded first, because 0.7 × 10 is a little over 7.
        return max(1, math.ceil(round(self._patience.quorum * len(self.expected()), 9)))

    def _require_enough(self, exchange: _Exchange) -> None:
        if exchange.rejected and len(set(self.expected()) - set(exchange.rejected)) < self._quorum():
            raise DrodError(
                f"The replies of {listing(exchange.rejected)} in {exchange.occasion} were rejected, "
                "which leaves no quorum.\nIf training has diverged, lower train.lr and run into a new folder."
            )


class _Wait:
    """The deadline of one exchange, and word to the user while it drags on."""

    def __init__(self, link: Link, patience: Patience, display: Display) -> None:
        self._link, self._deadline, self._display = link, patience.deadline, display
        self._start = self._last_word = link.now()
        self._said = ""

    def is_overdue(self) -> bool:
        return self._link.now() - self._start >= self._deadline

    def pause(self, last_event: float, awaited: list[str], is_quorate: bool) -> None:
        now = self._link.now()
        if now - max(self._last_word, last_event) >= _SECONDS_BEFORE_SAYING_WHO:
            until = f"until the deadline of {self._deadline:g} s" if is_quorate else "to make up the quorum"
            if (text := f"Waiting for {listing(awaited) or 'a client'}, {until}.") != self._said:
                self._display.note(text)
                self._said, self._last_word = text, now
        self._link.pause(now - last_event)
