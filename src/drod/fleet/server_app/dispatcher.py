"""Sends one run's requests to its clients and collects their replies, under a `WaitPolicy`."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod.exchange.messages import BadMessage, ClassList
from drod.fleet.server_app.client_manager import ClientManager, Received, Stage
from drod.fleet.server_app.waiting import PutOff, WaitPolicy
from drod.fleet.wire import AnyMessage, Result, to_body
from drod.privacy.fixed_point import Arrays

_SECONDS_BEFORE_NOTE = 15


class Outgoing(NamedTuple):
    message: AnyMessage
    arrays: Arrays
    reply_bytes: int = 0
    """The size of the reply's arrays, if that does not follow from the size of these."""


class Incoming(NamedTuple):
    result: Result
    arrays: Arrays


Check = Callable[[str, Incoming], str | None]
"""Takes a client's name and its reply, and returns what is wrong with the reply, if anything."""


@dataclass
class _Requests:
    """One request to each of several clients, and how far each has got."""

    label: str
    outgoing: Mapping[str, Outgoing]
    check: Check
    ids: dict[str, str] = field(default_factory=dict)
    accepted: set[str] = field(default_factory=set)
    rejected: list[str] = field(default_factory=list)
    bodies: dict[int, bytes] = field(default_factory=dict)
    """Clients of one tier share their arrays, which are then serialised once."""

    def unanswered(self) -> list[str]:
        return [name for name in self.outgoing if name not in self.accepted and name not in self.rejected]


class Dispatcher:
    def __init__(
        self, clients: ClientManager, members: Collection[str], policy: WaitPolicy, display: Display
    ) -> None:
        """`members` are the run's clients."""
        self.clients = clients
        self._members = members
        self._policy = policy
        self._display = display
        self.answered: set[str] = set()
        """The clients that have answered a request."""
        self.late: set[str] = set()
        """Those that were connected or required, and failed to."""

    def expected(self) -> list[str]:
        """The run's clients that are not revoked."""
        authorised = self.clients.link.authorised()
        return [name for name in self._members if name in authorised]

    def needed_in_last_task(self) -> list[str]:
        return self.expected() if self._policy.needs_last_task else []

    def wait_for_clients(self) -> list[ClassList]:
        """Wait for every client to join, or past the deadline for the quorum. Returns their class lists."""
        clients = self.clients
        wait = _Wait(clients, self._policy, self._display)
        while True:
            clients.poll()
            joined = clients.names_at(Stage.JOINED, Stage.READY)
            absent = [name for name in self.expected() if name not in joined]
            is_overdue = wait.is_overdue(absent)
            has_quorum = len(joined) >= self._quorum()
            if has_quorum and (not absent or is_overdue):
                if absent:
                    self._display.warn(f"Starting without {listing(absent)}, which can join later.")
                return [clients.class_lists[name] for name in self.expected() if name in clients.class_lists]
            wait.pause(absent, has_quorum)

    def ask(
        self, label: str, outgoing: Mapping[str, Outgoing], check: Check, needed: Collection[str] = ()
    ) -> Iterator[tuple[str, Incoming]]:
        """Yield the replies that come in time and pass `check`, as they come. `label` names them in warnings.

        A client is not waited for if it is away, or still at an earlier request. Those that were not asked
        count towards the quorum, so that a tier with a single client cannot hold up the rest. Those that are
        `needed` are waited for until they are revoked.
        """
        clients = self.clients
        wait = _Wait(clients, self._policy, self._display)
        requests = _Requests(label, outgoing, check)
        while True:
            yield from self._advance(requests)
            self._require_enough(requests)
            lacking = (
                sorted(set(needed).intersection(outgoing, self.expected()) - requests.accepted)
                if needed
                else []
            )
            if rejected := [name for name in lacking if name in requests.rejected]:
                raise last_task_lacking(rejected)
            if not (unanswered := requests.unanswered()):
                break
            not_asked = clients.names_at(Stage.JOINED, Stage.READY) - outgoing.keys()
            has_quorum = len(requests.accepted) + len(not_asked) >= self._quorum()
            working = [name for name in unanswered if self._is_working(name, requests)]
            is_overdue = wait.is_overdue(working)
            if lacking and (is_overdue or not working):
                wait.pause(lacking, has_quorum, is_last_task=True)
                continue
            if has_quorum and (not working or is_overdue):
                self._give_up_on(working, label)
                break
            wait.pause(working if has_quorum else unanswered, has_quorum)
        missing = outgoing.keys() - requests.accepted
        self.late |= missing & clients.connected.keys()
        self.go_on_without(missing, label)

    def deliver(self, outgoing: Mapping[str, Outgoing], await_absent: bool) -> set[str]:
        """Those that confirm their message within the deadline. No quorum is needed."""
        clients = self.clients
        wait = _Wait(clients, self._policy, self._display)
        requests = _Requests("sending the final model", outgoing, lambda name, reply: None)
        while True:
            self._advance(requests)
            reachable = clients.connected.keys() - clients.names_at(Stage.CLOSED)
            awaited = [name for name in requests.unanswered() if await_absent or name in reachable]
            if not awaited or wait.is_overdue(awaited):
                return requests.accepted
            wait.pause(awaited, has_quorum=True)

    def go_on_without(self, names: Collection[str], label: str) -> None:
        """Raises `PutOff` if the policy requires one of those clients."""
        self._put_off_for(self._policy.required.intersection(names), label)

    def on_total_lost(self, reason: str) -> None:
        """Called if a secure total of photos can never be opened. An update is then refused whole."""
        if self._policy.may_put_off:
            raise DrodError(reason)

    def wait_for_any(self, names: list[str], label: str) -> None:
        """Wait until one of the clients without which `label` cannot be done is ready, or is revoked."""
        if self._policy.may_put_off:
            self._put_off_for(names, label)
        wait = _Wait(self.clients, self._policy, self._display)
        self._display.note(
            f"Waiting for {listing(names)}, in {label}. Too few clients are left without them."
        )
        while set(names) <= set(self.expected()):
            wait.pause(names, has_quorum=False)
            self.clients.poll()
            if self.clients.names_at(Stage.READY).intersection(names):
                return

    def _put_off_for(self, names: Collection[str], label: str) -> None:
        if names:
            self.late.update(names)
            raise PutOff(f"{listing(sorted(names))} gave no usable reply in time, in {label}.")

    def _give_up_on(self, working: list[str], label: str) -> None:
        if working:
            self._display.warn(f"Going on without {listing(working)}, past the deadline in {label}.")
        for name in self.clients.connected.keys() & working:  # a required one may be away
            self.clients.connected[name].has_missed_deadline = True

    def _advance(self, requests: _Requests) -> list[tuple[str, Incoming]]:
        """Send what can be sent, and return the good replies that have come."""
        replies = [
            (received.name, reply)
            for received in self.clients.poll()
            if (reply := self._accept_or_reject(received, requests))
        ]
        for name in requests.unanswered():
            client = self.clients.connected.get(name)
            if client and client.stage is Stage.READY and client.awaited is None:
                message, arrays, reply_bytes = requests.outgoing[name]
                if id(arrays) not in requests.bodies:
                    requests.bodies[id(arrays)] = to_body(arrays)
                body = requests.bodies[id(arrays)]
                requests.ids[name] = self.clients.send(name, message, arrays, body, reply_bytes)
        return replies

    def _accept_or_reject(self, received: Received, requests: _Requests) -> Incoming | None:
        name, request_id, content = received
        if request_id != requests.ids.get(name):
            self._display.warn(f"Rejected a reply of client {name}, which is stale: it missed its deadline.")
            return None
        fault: str | None
        if isinstance(content, BadMessage):
            fault = str(content)
        elif not isinstance(content.message, Result):
            fault = "is of the wrong kind"
        elif not (fault := requests.check(name, reply := Incoming(content.message, content.arrays))):
            requests.accepted.add(name)
            self.answered.add(name)
            return reply
        elif name in self._policy.required:
            # The same batch would give the same reply again, so putting it off would never end.
            raise DrodError(f"The reply of {name} in {requests.label} {fault}.")
        requests.rejected.append(name)
        self._display.warn(f"Rejected the reply of client {name} in {requests.label}, which {fault}.")
        return None

    def _is_working(self, name: str, requests: _Requests) -> bool:
        """Whether it is required, busy with this request, or joining, for which it gets one deadline."""
        if name in self._policy.required:
            return True
        if (client := self.clients.connected.get(name)) is None or client.stage is Stage.CLOSED:
            return False
        if client.stage is Stage.READY:
            return client.awaited == requests.ids.get(name)
        return not client.has_missed_deadline

    def _quorum(self) -> int:
        return self._policy.needed(len(self.expected()))

    def _require_enough(self, requests: _Requests) -> None:
        if requests.rejected and len(set(self.expected()) - set(requests.rejected)) < self._quorum():
            raise DrodError(
                f"The replies of {listing(requests.rejected)} in {requests.label} were rejected, "
                "which leaves no quorum.\nIf training has diverged, lower train.lr and run into a new folder."
            )


def last_task_lacking(names: Collection[str]) -> DrodError:
    return DrodError(
        f"The last task lacks the images of {listing(names)}, and no later task could bring them. Repeat "
        "this command once that is mended, or finish without those images by drod fleet revoke."
    )


class _Wait:
    """The deadline of one request, with a note to the user if it takes long."""

    def __init__(self, clients: ClientManager, policy: WaitPolicy, display: Display) -> None:
        self._clients = clients
        self._policy = policy
        self._display = display
        self._start = self._last_note = clients.link.now()
        self._last_text = ""

    def is_overdue(self, awaited: list[str]) -> bool:
        link = self._clients.link
        if self._policy.may_put_off and set(awaited).intersection(link.transferring()):
            self._start = link.now()
        return link.now() - self._start >= self._policy.deadline

    def pause(self, awaited: list[str], has_quorum: bool, is_last_task: bool = False) -> None:
        now = self._clients.link.now()
        last_event = self._clients.last_event
        if now - max(self._last_note, last_event) >= _SECONDS_BEFORE_NOTE:
            until = (
                f"until the deadline of {self._policy.deadline:g} s"
                if has_quorum
                else "to make up the quorum"
            )
            if is_last_task:
                until = "whose images the run needs. To finish without them, use drod fleet revoke"
            if (text := f"Waiting for {listing(awaited) or 'a client'}, {until}.") != self._last_text:
                self._display.note(text)
                self._last_text = text
                self._last_note = now
        self._clients.link.pause(now - last_event)
