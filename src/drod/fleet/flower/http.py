"""Flower's HTTP clients: opening them, polling and heartbeats."""

import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import httpx
from flwr.supercore.protobuf.client import ProtobufClient, ProtobufClientInterceptor

from drod._utils.errors import DrodError
from drod.fleet.folders.address import Address

Client = TypeVar("Client", bound=ProtobufClient)

HEARTBEAT_SECONDS = 10
"""The least that Flower takes. After twice this in silence, a client counts as gone."""
IDLE_SECONDS = 3
"""How long an unused connection is kept. Flower closes it after 5 s, and a call made just then would fail."""

_SHORTEST_PAUSE = 0.02
# Polling slows as a wait goes on, so that it adds this share to the wait at most.
_PAUSE_SHARE = 0.125


def open_client(
    kind: type[Client], address: Address, authority: str, *interceptors: ProtobufClientInterceptor
) -> Client:
    """Trusts the fleet's `authority` alone."""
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
        timeout=httpx.Timeout(60, connect=10),
        limits=httpx.Limits(keepalive_expiry=IDLE_SECONDS),
        trust_env=not address.listener().host,
    )
    return client


def pause(idle_seconds: float, longest: float) -> None:
    time.sleep(min(longest, max(_SHORTEST_PAUSE, _PAUSE_SHARE * idle_seconds)))


@contextmanager
def heartbeats(beat: Callable[[], object]) -> Iterator[None]:
    """Tell Flower that we are alive, however long the work takes. Failures show in the other calls."""
    stopped = threading.Event()

    def repeat() -> None:
        while not stopped.wait(HEARTBEAT_SECONDS / 2):
            with suppress(httpx.HTTPError, RuntimeError):  # the latter from a client that was just closed
                beat()

    threading.Thread(target=repeat, name="drod-heartbeat", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
