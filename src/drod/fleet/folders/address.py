"""A server's host and port."""

import ipaddress
import re
import socket
from typing import NamedTuple, Self

from drod._utils.errors import DrodError

LOOPBACK = "127.0.0.1"

_LABEL = r"[a-z0-9][a-z0-9_-]{0,62}"
_ADDRESS = re.compile(rf"(?:((?:{_LABEL}\.){{0,20}}{_LABEL})|\[([0-9a-f:.]{{2,45}})\]):([0-9]{{1,5}})")
_NUMERIC = re.compile(r"[0-9.]+|.*:.*")


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _ADDRESS.fullmatch(text.strip().lower())
        address = match and cls(match[1] or match[2], int(match[3]))
        if (
            not address
            or not 0 < address.port < 2**16
            or (_NUMERIC.fullmatch(address.host) and not address.ip)
        ):
            raise DrodError(
                f"{text!r} is not an address. Give HOST:PORT, as in fleet.example.org:9443 or [::1]:9443."
            )
        return address

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    def listener(self) -> "Address":
        """Where a server with this address listens: loopback, or every interface, to suit a router."""
        if self.host == "localhost":
            return Address(LOOPBACK, self.port)
        return self if self.ip and self.ip.is_loopback else Address("", self.port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def free_address() -> Address:
    """A loopback address whose port is free now."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        return Address(LOOPBACK, probe.getsockname()[1])
