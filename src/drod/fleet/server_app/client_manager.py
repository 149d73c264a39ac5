"""The connected clients: how far each has got in joining, and which request it has yet to answer.

A client gets a handshake, then the version in service if there is one and it lacks that, then the run's plan
and the files that it asks for.
"""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from pydantic import BaseModel

from drod._utils.display import Display
from drod._utils.errors import DrodError, printable
from drod._utils.files import is_system_fault
from drod.exchange.messages import BadMessage, ClassList, Plan
from drod.fleet import wire
from drod.fleet.link import Link
from drod.fleet.wire import Unpacked
from drod.privacy.fixed_point import Arrays
from drod.runs import ENCODERS_FOLDER

# A reply may have float64 where its request had float32, and a few arrays more.
_REPLY_FACTOR = 2
_REPLY_ALLOWANCE = 2**20
_LONGEST_REASON = 2000
# A watching client connects anew whenever it has news, which is worth a note only after so long.
_SECONDS_AWAY = 600


class Stage(Enum):
    NEW = auto()
    JOINED = auto()
    """It has answered the handshake."""
    READY = auto()
    """It has the plan, and the files that it needs."""
    CLOSED = auto()
    """Turned away, or sent its final tier. Nothing more passes on this connection."""


@dataclass
class Connection:
    id: str
    stage: Stage = Stage.NEW
    handshake: wire.Handshake | None = None
    """The one that it was sent, while that holds."""
    awaited: str | None = None
    """The id of the request that it has yet to answer."""
    asked: wire.AnyMessage | None = None
    answered: str | None = None
    """The id of the request that it answered last."""
    has_missed_deadline: bool = False
    files: set[str] = field(default_factory=set)
    """Those that it has been sent."""
    unserved: Plan | None = None
    """That of a version which could not be exported for it. It waits for another."""

    @property
    def takes_part(self) -> bool:
        """Whether it is a client of the run that is under way."""
        return self.handshake is not None and not (self.handshake.orders and not self.handshake.orders.update)


class KnownClient(BaseModel):
    """What the server knows of a client, over all its connections."""

    last_contact: float | None = None
    is_connected: bool = False
    report: wire.Report = wire.Report()
    missed: int = 0
    """How many updates in a row it has missed a deadline in."""
    fault: str = ""
    """Why it was turned away, if it was."""


class Versions(Protocol):
    """The version in service, which every client is to have."""

    def plan_in_service(self) -> Plan | None: ...

    def model_in_service(self, name: str) -> tuple[wire.FinalModel, Arrays]: ...


class Received(NamedTuple):
    name: str
    request_id: str
    content: Unpacked | BadMessage


@dataclass
class ClientManager:
    link: Link
    greet: Callable[[str], wire.Handshake | wire.Refusal]
    """What a client is told first. Whenever that changes, `greet_again` must be called."""
    display: Display
    versions: Versions | None = None
    known: dict[str, KnownClient] = field(default_factory=dict)
    on_poll: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self.connected: dict[str, Connection] = {}
        self.class_lists: dict[str, ClassList] = {}
        self.last_event = self.link.now()
        self._plan: Plan | None = None
        self._files: dict[str, Path] = {}
        self._reported_at: dict[str, float] = {}

    def announce(self, plan: Plan | None, run: Path) -> None:
        """Send each client `plan`, which makes it ready, and offer any encoders in the folder `run`."""
        self._plan = plan
        self._files = {path.name: path for path in (run / ENCODERS_FOLDER).glob("*.onnx")}

    def greet_again(self) -> None:
        for client in self.connected.values():
            client.handshake = None

    def names_at(self, *stages: Stage) -> set[str]:
        return {name for name, client in self.connected.items() if client.stage in stages}

    def has_joined(self, name: str) -> bool:
        """Whether it has answered the latest handshake."""
        client = self.connected.get(name)
        return bool(client and client.handshake and client.stage in (Stage.JOINED, Stage.READY))

    def is_idle(self, name: str) -> bool:
        """Whether it has joined, has the version in service, and has nothing to answer."""
        return (
            self.has_joined(name) and self.connected[name].awaited is None and not self._lacks_version(name)
        )

    def waited(self, name: str) -> float:
        """Seconds since the first of its waiting photos came."""
        return self.known[name].report.waited + self.link.now() - self._reported_at[name]

    def poll(self) -> list[Received]:
        """Move each joining client a step on, and return the replies of ready clients."""
        self.on_poll()
        self._update_connections()
        replies = [reply for name, packet in self.link.receive() if (reply := self._receive(name, packet))]
        for name, client in self.connected.items():
            if client.awaited is None:
                self._send_next_step(name, client)
        for name, known in self.known.items():
            known.is_connected = name in self.connected and self.connected[name].stage is not Stage.CLOSED
            if name in self.connected:
                known.last_contact = time.time()
        return replies

    def send(
        self,
        name: str,
        message: wire.AnyMessage,
        arrays: Arrays | None = None,
        body: bytes | None = None,
        reply_bytes: int = 0,
    ) -> str:
        """Returns the request's id."""
        client = self.connected[name]
        request_id = secrets.token_hex(8)
        packet = wire.pack(request_id, message, arrays, body)
        allowance = wire.MAX_HEADER_BYTES if client.stage is Stage.NEW else _REPLY_ALLOWANCE
        self.link.send(name, packet, (reply_bytes or _REPLY_FACTOR * len(packet.body)) + allowance)
        client.awaited = request_id
        client.asked = message
        self.last_event = self.link.now()
        return request_id

    def _update_connections(self) -> None:
        online = self.link.online()
        for name in [name for name, client in self.connected.items() if online.get(name) != client.id]:
            self.link.withdraw(name)
            if self.connected.pop(name).stage is not Stage.CLOSED and name in self.class_lists:
                self.display.note(f"Client {name} has left.")
        for name in online.keys() - self.connected.keys():
            self.connected[name] = Connection(online[name])

    def _receive(self, name: str, packet: wire.Packet | BadMessage | None) -> Received | None:
        """The reply, if it is one of a ready client. Any other is a step in joining."""
        client = self.connected[name]
        request_id = client.awaited
        client.awaited = None
        self.last_event = self.link.now()
        if packet is None or request_id is None:
            return None
        content = _unpack_reply(packet, request_id, client.answered)
        client.answered = request_id
        if client.stage is not Stage.READY:
            self._on_joining_reply(
                name, client, content if isinstance(content, BadMessage) else content.message
            )
            return None
        if isinstance(client.asked, wire.FinalModel):
            client.stage = Stage.CLOSED
        return Received(name, request_id, content)

    def _send_next_step(self, name: str, client: Connection) -> None:
        if client.unserved and self.versions and client.unserved != self.versions.plan_in_service():
            client.stage = Stage.NEW
            client.unserved = None
        if client.stage is Stage.CLOSED:
            return
        if client.stage is Stage.NEW or not client.handshake:
            self._send_handshake(name, client)
        elif client.stage is Stage.JOINED and (plan := self._lacks_version(name)):
            self.send(name, plan)
        elif client.stage is Stage.JOINED and client.takes_part and self._plan:
            self.send(name, self._plan)

    def _send_handshake(self, name: str, client: Connection) -> None:
        # A connection can outlast many updates, and each waits for it anew once it is free.
        client.stage = Stage.NEW
        client.has_missed_deadline = False
        known = self.known.setdefault(name, KnownClient())
        self.send(name, message := self.greet(name))
        if isinstance(message, wire.Refusal):
            self._turn_away(name, client, message.reason)
            return
        client.handshake = message
        if message.orders and time.time() - (known.last_contact or 0) > _SECONDS_AWAY:
            self.display.note(f"Client {name} has connected.")

    def _on_joining_reply(self, name: str, client: Connection, reply: wire.AnyMessage | BadMessage) -> None:
        known = self.known.setdefault(name, KnownClient())
        match client.stage, reply:
            case Stage.CLOSED, _:
                pass
            case Stage.NEW, ClassList() as class_list:
                client.stage = Stage.JOINED
                self.class_lists[name] = class_list
                self.display.note(f"Client {name} has joined.")
            case Stage.NEW, wire.Report() as report:
                client.stage = Stage.JOINED
                known.report = report
                known.fault = ""
                self._reported_at[name] = self.link.now()
            case Stage.JOINED, wire.Result() | wire.FileRequest() if not client.handshake:
                pass  # it answers orders that no longer hold
            case Stage.JOINED, wire.FileRequest(name=file) if file in self._files.keys() - client.files:
                client.files.add(file)
                self.send(name, wire.File(), {"content": np.fromfile(self._files[file], np.uint8)})
            case Stage.JOINED, wire.Result() if plan := self._lacks_version(name):
                self._install_version(name, client, plan)
            case Stage.JOINED, wire.Result():
                client.stage = Stage.READY
            case _, wire.Refusal(reason=reason):
                self._turn_away(name, client, printable(" ".join(reason[:_LONGEST_REASON].split())))
            case _, BadMessage() as fault:
                self._turn_away(name, client, printable(f"Its reply {fault}."))
            case _:
                self._turn_away(name, client, "Its reply is of the wrong kind.")

    def _install_version(self, name: str, client: Connection, plan: Plan) -> None:
        """The next step after the client has confirmed that version's `plan`, or then its model."""
        assert self.versions
        if isinstance(client.asked, wire.FinalModel):
            installed = {"version": client.asked.version, "run": plan.run}
            self.known[name].report = self.known[name].report.model_copy(update=installed)
            return
        try:
            model = self.versions.model_in_service(name)
        except DrodError as error:  # a tier that was enrolled since the update is exported only now
            if is_system_fault(error):
                raise
            client.unserved = plan
            self._turn_away(name, client, f"Its tier cannot be exported. {' '.join(str(error).split())}")
        else:
            self.send(name, *model)

    def _lacks_version(self, name: str) -> Plan | None:
        """The plan of the version in service, if there is one and the client has another."""
        plan = self.versions.plan_in_service() if self.versions else None
        return plan if plan and plan.run != self.known[name].report.run else None

    def _turn_away(self, name: str, client: Connection, reason: str) -> None:
        client.stage = Stage.CLOSED
        self.known[name].fault = reason
        self.display.warn(f"Client {name} cannot join. {reason}")


def _unpack_reply(
    received: wire.Packet | BadMessage, request_id: str, previous: str | None
) -> Unpacked | BadMessage:
    if isinstance(received, BadMessage):
        return received
    try:
        unpacked = wire.unpack(received)
    except BadMessage as fault:
        return fault
    if unpacked.request_id == request_id:
        return unpacked
    if unpacked.request_id == previous:
        return BadMessage("repeats an earlier one")
    return BadMessage("is stale: it answers another request")
