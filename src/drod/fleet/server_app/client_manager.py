"""The connected clients: how far each has got in joining, and which request it has yet to answer."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from drod._utils.display import Display
from drod.fleet import wire
from drod.fleet.link import Link
from drod.fleet.shared_settings import handshake
from drod.fleet.wire import BadPacket, Unpacked
from drod.runs import ENCODERS_FOLDER
from drod.settings import Settings

# A reply may have float64 where its request had float32, and a few arrays more.
_REPLY_FACTOR, _REPLY_ALLOWANCE = 2, 2**20
_LONGEST_REASON = 2000


class Stage(Enum):
    NEW = auto()
    JOINED = auto()
    """It has sent its class list."""
    READY = auto()
    """It has the plan, and the files that it needs."""
    CLOSED = auto()
    """Turned away, or sent its final tier. Nothing more passes on this connection."""


@dataclass
class Connection:
    id: str
    stage: Stage = Stage.NEW
    awaited: str | None = None
    """The id of the request that it has yet to answer."""
    asked: wire.Message | None = None
    answered: str | None = None
    """The id of the request that it answered last."""
    has_missed_deadline: bool = False
    files: set[str] = field(default_factory=set)
    """Those that it has been sent."""


class Received(NamedTuple):
    name: str
    request_id: str
    content: Unpacked | BadPacket


class ClientManager:
    def __init__(
        self, link: Link, settings: Settings, plugin_digests: Mapping[str, str], display: Display
    ) -> None:
        self.link, self._display, self._names = link, display, settings.fleet.members()
        self._handshake = partial(handshake, settings, plugin_digests)
        self.connected: dict[str, Connection] = {}
        self._class_lists: dict[str, wire.ClassList] = {}
        self.plan: wire.Plan | None = None
        """Once it is set, each client is sent it and becomes ready."""
        self.files: dict[str, Path] = {}
        """Those that a joining client may ask for, by name."""
        self.last_event = link.now()

    def announce(self, plan: wire.Plan, out: Path) -> None:
        """Set the plan, and offer the encoders of the run in `out`, if it has any."""
        self.plan, self.files = plan, {path.name: path for path in (out / ENCODERS_FOLDER).glob("*.onnx")}

    def expected(self) -> list[str]:
        """The clients of this run that are not revoked."""
        return [name for name in self._names if name in self.link.authorised()]

    def class_lists(self) -> list[wire.ClassList]:
        return [self._class_lists[name] for name in self.expected() if name in self._class_lists]

    def names_at(self, *stages: Stage) -> set[str]:
        return {name for name, client in self.connected.items() if client.stage in stages}

    def poll(self) -> list[Received]:
        """Move each joining client a step on, and return the replies of ready clients."""
        self._update_connections()
        replies = []
        for name, received in self.link.receive():
            client, self.last_event = self.connected[name], self.link.now()
            request_id, client.awaited = client.awaited, None
            if received is None or request_id is None:
                continue
            content, client.answered = _unpack_reply(received, request_id, client.answered), request_id
            if client.stage is not Stage.READY:
                self._handle_joining_reply(name, client, content)
                continue
            replies.append(Received(name, request_id, content))
            if isinstance(client.asked, wire.FinalModel):
                client.stage = Stage.CLOSED
        for name, client in self.connected.items():
            if client.awaited is None:
                self._send_next_step(name, client)
        return replies

    def send(
        self,
        name: str,
        message: wire.Message,
        arrays: wire.Arrays | None = None,
        body: bytes | None = None,
        reply_bytes: int = 0,
    ) -> str:
        """Returns the request's id."""
        client, request_id = self.connected[name], secrets.token_hex(8)
        packet = wire.pack(request_id, message, arrays, body)
        allowance = wire.MAX_HEADER_BYTES if client.stage is Stage.NEW else _REPLY_ALLOWANCE
        self.link.send(name, packet, (reply_bytes or _REPLY_FACTOR * len(packet.body)) + allowance)
        client.awaited, client.asked, self.last_event = request_id, message, self.link.now()
        return request_id

    def _update_connections(self) -> None:
        online = self.link.online()
        for name in [name for name, client in self.connected.items() if online.get(name) != client.id]:
            self.link.withdraw(name)
            if self.connected.pop(name).stage is not Stage.CLOSED:
                self._note_leaving(name)
        for name in online.keys() - self.connected.keys():
            self.connected[name] = Connection(online[name])

    def _note_leaving(self, name: str) -> None:
        self._display.note(f"Client {name} has left.")

    def _send_next_step(self, name: str, client: Connection) -> None:
        if client.stage is Stage.NEW and name not in self._names:
            reason = "It was added after this run began, and can join the next run or extension."
            self._display.warn(f"Client {name} is turned away. {reason}")
            self.send(name, wire.Refusal(reason=reason))
            client.stage = Stage.CLOSED
        elif client.stage is Stage.NEW:
            self.send(name, self._handshake(name))
        elif client.stage is Stage.JOINED and self.plan:
            self.send(name, self.plan)

    def _handle_joining_reply(self, name: str, client: Connection, content: Unpacked | BadPacket) -> None:
        match client.stage, content if isinstance(content, BadPacket) else content.message:
            case Stage.NEW, wire.ClassList() as class_list:
                client.stage, self._class_lists[name] = Stage.JOINED, class_list
                self._display.note(f"Client {name} has joined.")
                return
            case Stage.JOINED, wire.Result():
                client.stage = Stage.READY
                return
            case Stage.JOINED, wire.FileRequest(name=file) if file in self.files and file not in client.files:
                client.files.add(file)
                self.send(name, wire.File(), {"content": np.fromfile(self.files[file], np.uint8)})
                return
            case Stage.CLOSED, _:
                return
            case _, wire.Refusal(reason=reason):
                one_line = " ".join(reason[:_LONGEST_REASON].split())
                self._display.warn(f"Client {name} cannot join. {one_line}")
            case _, fault:
                fault_text = fault if isinstance(fault, BadPacket) else "is of the wrong kind"
                self._display.warn(f"Client {name} cannot join: its reply {fault_text}.")
        client.stage = Stage.CLOSED


def _unpack_reply(
    received: wire.Packet | BadPacket, request_id: str, previous: str | None
) -> Unpacked | BadPacket:
    if isinstance(received, BadPacket):
        return received
    try:
        unpacked = wire.unpack(received)
    except BadPacket as fault:
        return fault
    if unpacked.request_id == request_id:
        return unpacked
    if unpacked.request_id == previous:
        return BadPacket("repeats an earlier one")
    return BadPacket("is stale: it answers another request")
