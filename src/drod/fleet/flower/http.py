"""Flower's HTTP clients: opening them, and polling."""

import ssl
import time
from typing import TypeVar

import httpx
from flwr.supercore.protobuf.client import ProtobufClient, ProtobufClientInterceptor

from drod._utils.errors import DrodError
from drod.fleet.folders.address import Address

Client = TypeVar("Client", bound=ProtobufClient)

IDLE_SECONDS = 3
"""How long an unused connection is kept. Flower closes it after 5 s, and a call made just then would fail."""

LONGEST_POLL = 45.0
"""The most seconds between an idle client's polls."""

_SHORTEST_PAUSE = 0.05
# Polling slows as a wait goes on. It adds the early share to the wait, up to a second, or else the
# late share.
_EARLY_SHARE, _LATE_SHARE = 0.5, 0.125


def open_client(
    kind: type[Client],
    address: Address,
    authority: str,
    *interceptors: ProtobufClientInterceptor,
    idle_seconds: float = IDLE_SECONDS,
) -> Client:
    """Open one of Flower's HTTP clients, which trusts only the fleet's certificate `authority`."""
    trust = ssl.create_default_context(cadata=authority)
    try:
        client = kind(f"https://{address}", interceptors=interceptors, verify=trust)
    except (ImportError, ValueError, httpx.InvalidURL) as error:
        raise DrodError(
            "HTTP_PROXY, HTTPS_PROXY, ALL_PROXY or NO_PROXY has a value that Flower cannot use, "
            "such as a SOCKS proxy. Unset it for this command."
        ) from error
    # Flower's own would send loopback traffic to whatever HTTPS_PROXY names.
    client.close()
    client._client = httpx.Client(
        verify=trust,
        timeout=httpx.Timeout(60, connect=30),
        limits=httpx.Limits(keepalive_expiry=idle_seconds),
        trust_env=not address.listener().host,
    )
    client._client.headers.clear()  # they would be a tenth of an idle client's traffic
    return client


def pause_seconds(idle_seconds: float, longest: float) -> float:
    """How long to pause before the next poll, after `idle_seconds` of waiting."""
    return min(
        longest, max(_SHORTEST_PAUSE, min(1.0, _EARLY_SHARE * idle_seconds), _LATE_SHARE * idle_seconds)
    )


def pause(idle_seconds: float, longest: float) -> None:
    time.sleep(pause_seconds(idle_seconds, longest))
