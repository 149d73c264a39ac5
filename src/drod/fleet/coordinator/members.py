"""Who is connected, how far each has got in joining, and what each has yet to answer."""

import secrets
from dataclasses import dataclass
from enum import Enum, auto

from drod._utils.display import Display
from drod.fleet.link import Link
from drod.fleet.terms import greeting
from drod.fleet.wire import (
    MAX_HEADER_BYTES,
    BadParcel,
    Census,
    Done,
    Farewell,
    Letter,
    Opened,
    Parcel,
    Plan,
    Refusal,
    pack,
    unpack,
)
from drod.methods.experiment import Experiment
from drod.nn.tensors import Tensors

# A reply may have float64 where its request had float32, and a few tensors more.
_REPLY_FACTOR, _REPLY_ALLOWANCE = 2, 2**20
_LONGEST_REASON = 2000


class Stage(Enum):
    NEW = auto()
    COUNTED = auto()
    READY = auto()
    DISMISSED = auto()
    """Turned away, or sent its final tier. Nothing more passes on this connection."""


@dataclass
class Member:
    connection: str
    stage: Stage = Stage.NEW
    awaited: str | None = None
    """The ticket of the parcel that it has yet to answer."""
    asked: Letter | None = None
    answered: str | None = None
    """The ticket that it answered last."""
    has_missed_deadline: bool = False


@dataclass(frozen=True)
class Arrival:
    name: str
    ticket: str
    content: Opened | BadParcel


class Members:
    def __init__(self, link: Link, experiment: Experiment, display: Display) -> None:
        self._link, self._experiment, self._display = link, experiment, display
        self.present: dict[str, Member] = {}
        self.censuses: dict[str, Census] = {}
        self.plan: Plan | None = None
        """Once it is set, each client is told it and becomes ready."""
        self.last_event = link.now()

    def expected(self) -> list[str]:
        """The clients of this run that are not revoked."""
        return [name for name in self._experiment.client_names if name in self._link.keyed()]

    def at(self, *stages: Stage) -> set[str]:
        return {name for name, member in self.present.items() if member.stage in stages}

    def poll(self) -> list[Arrival]:
        """Take each newcomer a step further, and return the replies of ready clients."""
        self._take_attendance()
        arrivals = []
        for name, received in self._link.receive():
            member, self.last_event = self.present[name], self._link.now()
            ticket, member.awaited = member.awaited, None
            if received is None or ticket is None:
                continue
            content, member.answered = _opened(received, ticket, member.answered), ticket
            if member.stage is not Stage.READY:
                self._admit(name, member, content)
                continue
            arrivals.append(Arrival(name, ticket, content))
            if isinstance(member.asked, Farewell):
                member.stage = Stage.DISMISSED
        for name, member in self.present.items():
            if member.awaited is None:
                self._introduce(name, member)
        return arrivals

    def send(
        self, name: str, letter: Letter, tensors: Tensors | None = None, body: bytes | None = None
    ) -> str:
        """Returns the ticket."""
        member, ticket = self.present[name], secrets.token_hex(8)
        parcel = pack(ticket, letter, tensors, body)
        allowance = MAX_HEADER_BYTES if member.stage is Stage.NEW else _REPLY_ALLOWANCE
        self._link.send(name, parcel, _REPLY_FACTOR * len(parcel.body) + allowance)
        member.awaited, member.asked, self.last_event = ticket, letter, self._link.now()
        return ticket

    def _take_attendance(self) -> None:
        online = self._link.online()
        for name in [name for name, member in self.present.items() if online.get(name) != member.connection]:
            self._link.withdraw(name)
            if self.present.pop(name).stage is not Stage.DISMISSED:
                self._display.note(f"Client {name} has left.")
        for name in online.keys() - self.present.keys():
            self.present[name] = Member(online[name])

    def _introduce(self, name: str, member: Member) -> None:
        if member.stage is Stage.NEW and name not in self._experiment.client_names:
            reason = "It was added after this run began, and can join the next run or extension."
            self._display.warn(f"Client {name} is turned away. {reason}")
            self.send(name, Refusal(reason=reason))
            member.stage = Stage.DISMISSED
        elif member.stage is Stage.NEW:
            self.send(name, greeting(self._experiment, name))
        elif member.stage is Stage.COUNTED and self.plan:
            self.send(name, self.plan)

    def _admit(self, name: str, member: Member, content: Opened | BadParcel) -> None:
        match member.stage, content if isinstance(content, BadParcel) else content.letter:
            case Stage.NEW, Census() as census:
                member.stage, self.censuses[name] = Stage.COUNTED, census
                self._display.note(f"Client {name} has joined.")
                return
            case Stage.COUNTED, Done():
                member.stage = Stage.READY
                return
            case Stage.DISMISSED, _:
                return
            case _, Refusal(reason=reason):
                one_line = " ".join(reason[:_LONGEST_REASON].split())
                self._display.warn(f"Client {name} cannot join. {one_line}")
            case _, fault:
                fault_text = fault if isinstance(fault, BadParcel) else "is of the wrong kind"
                self._display.warn(f"Client {name} cannot join: its reply {fault_text}.")
        member.stage = Stage.DISMISSED


def _opened(received: Parcel | BadParcel, ticket: str, previous: str | None) -> Opened | BadParcel:
    if isinstance(received, BadParcel):
        return received
    try:
        opened = unpack(received)
    except BadParcel as fault:
        return fault
    if opened.ticket == ticket:
        return opened
    if opened.ticket == previous:
        return BadParcel("repeats an earlier one")
    return BadParcel("is stale: it answers another request")
