"""What the server needs of the network. `flower/` provides it, and tests use a stand-in."""

from collections.abc import Collection, Iterator, Mapping
from typing import Protocol

from drod.exchange.messages import BadMessage
from drod.fleet.wire import Packet


class Link(Protocol):
    """The server's end. A client has at most one packet to answer at a time."""

    def authorised(self) -> Collection[str]:
        """The clients whose keys are valid."""

    def online(self) -> Mapping[str, str]:
        """Each connected client, with a text that changes whenever it connects anew."""

    def send(self, name: str, packet: Packet, reply_limit: int) -> None:
        """`reply_limit` is in bytes."""

    def receive(self) -> Iterator[tuple[str, Packet | BadMessage | None]]:
        """The replies that have come, without waiting. None stands for one that never will."""

    def transferring(self) -> Collection[str]:
        """The clients whose request or reply is on its way and making progress, as of the last `online`."""

    def withdraw(self, name: str) -> None:
        """Give up on the reply."""

    def pause(self, idle_seconds: float) -> None:
        """Wait a moment, given how long nothing has happened."""

    def now(self) -> float: ...
