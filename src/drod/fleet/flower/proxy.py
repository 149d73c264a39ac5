"""Caddy on the public port, passing on only what a client needs of Flower.

Flower serves its clients and its administration on one port, and asks no credentials for the latter.
"""

import errno
import json
import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.fleet.flower.http import IDLE_SECONDS
from drod.fleet.flower.server_end import flower_link
from drod.fleet.flower.superlink import SuperLink
from drod.fleet.folders.address import Address
from drod.fleet.folders.private import write_private
from drod.fleet.folders.reading import ServerFolder
from drod.fleet.link import Link
from drod.fleet.services import Service, free_address

# Matched against the request as it was sent, so that no spelling of another path gets through.
_FLEET_ROUTES = (
    "^/v1/fleet/((de)?activate-node|send-node-heartbeat|(pull|push)-(messages|object)"
    "|confirm-message-received)$"
)
_LARGEST_REQUEST = 5 * 2**20
# The proxy of a server that was just killed takes a moment to let go of its port.
_SECONDS_FOR_PORT = 5


def find_proxy() -> str:
    if not (program := shutil.which("caddy")):
        raise DrodError(
            "A fleet's server needs Caddy on its public port, and there is no caddy on PATH.\n"
            "Install it with `apt install caddy`, or from conda-forge."
        )
    return program


def _require_free(listener: Address) -> None:
    """Caddy would share a port with another Caddy, and say nothing."""
    end = time.monotonic() + _SECONDS_FOR_PORT
    while True:
        try:
            family = socket.AF_INET6 if ":" in listener.host else socket.AF_INET
            return socket.create_server(listener, family=family).close()
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > end:
                reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
                raise DrodError(
                    f"Cannot listen on {listener}: {reason}. Free that port, or choose another with --listen."
                ) from error
            time.sleep(0.2)


@contextmanager
def public_link(folder: ServerFolder, listener: Address, display: Display) -> Iterator[Link]:
    """The `Link` of a deployed server: the SuperLink on loopback, and Caddy on `listener`."""
    _require_free(listener)
    services: list[Service] = []

    def watch() -> None:
        for service in services:
            service.require_running()

    with (
        SuperLink(folder, free_address()) as superlink,
        flower_link(folder, superlink, watch, display) as link,
        # Last, so that no client finds the port open before its key is registered.
        _start_proxy(superlink, listener) as proxy,
    ):
        services += [superlink, proxy]
        proxy.await_listener(listener)
        where = listener if listener.host else f"port {listener.port} of every interface"
        display.note(f"Listening on {where}, for clients that call {folder.address()}.")
        yield link


def _start_proxy(superlink: SuperLink, listener: Address) -> Service:
    scratch = superlink.scratch
    write_private(scratch / "caddy.json", json.dumps(_configuration(superlink, listener), indent=1))
    command = [find_proxy(), "run", "--config", str(scratch / "caddy.json")]
    environment = dict.fromkeys(("XDG_CONFIG_HOME", "XDG_DATA_HOME"), str(scratch))
    return Service("The proxy", command, scratch / "proxy.log", environment)


def _configuration(superlink: SuperLink, listener: Address) -> dict[str, Any]:
    forward = {
        "handler": "reverse_proxy",
        "upstreams": [{"dial": str(superlink.address)}],
        "transport": {
            "protocol": "http",
            "tls": {"root_ca_pem_files": [str(superlink.authority_file)]},
            # 32 is Caddy's default, which it applies only if nothing here is set.
            "keep_alive": {"idle_timeout": f"{IDLE_SECONDS}s", "max_idle_conns_per_host": 32},
        },
    }
    server = {
        "listen": [str(listener)],
        "protocols": ["h1"],
        "keepalive_interval": "5m",  # TCP's probes every 15 s would cost an idle client 0.6 MB a day
        "automatic_https": {"disable": True},
        "tls_connection_policies": [{"certificate_selection": {"any_tag": ["fleet"]}}],
        "routes": [
            {
                "match": [
                    {"method": ["POST"], "vars_regexp": {"{http.request.uri}": {"pattern": _FLEET_ROUTES}}}
                ],
                "handle": [{"handler": "request_body", "max_size": _LARGEST_REQUEST}, forward],
            },
            {"handle": [{"handler": "static_response", "status_code": 403}]},
        ],
    }
    files = {
        "certificate": str(superlink.certificate_file),
        "key": str(superlink.key_file),
        "tags": ["fleet"],
    }
    return {
        "admin": {"disabled": True, "config": {"persist": False}},
        "logging": {"logs": {"default": {"level": "ERROR"}}},
        "apps": {"tls": {"certificates": {"load_files": [files]}}, "http": {"servers": {"fleet": server}}},
    }
