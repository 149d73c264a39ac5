"""The two programs that a fleet's server runs: Flower's SuperLink, and Caddy in front of it.

The SuperLink serves clients and its own administration on one port, and asks no credentials for the latter.
So it listens on loopback alone, and Caddy passes on from the public port only the calls that a client needs.
"""

import errno
import json
import os
import secrets
import shutil
import socket
import sysconfig
from typing import Any

from tenacity import (
    RetryError,
    Retrying,
    retry_if_exception,
    retry_if_exception_type,
    stop_after_delay,
    wait_fixed,
)

from drod._utils.errors import DrodError
from drod._utils.files import make_private_folder, write_private
from drod.fleet.flower import OFFLINE_ENVIRONMENT
from drod.fleet.flower.http import IDLE_SECONDS
from drod.fleet.folders import keys
from drod.fleet.folders.address import LOOPBACK, Address
from drod.fleet.folders.reading import AUTHORITY_FILE, ServerFolder
from drod.fleet.processes import LoggedProcess

_SCRATCH_FOLDER = "running"
_SUPERLINK = "flower-superlink"
# Matched against the request as it was sent, so that no spelling of another path gets through.
_FLEET_ROUTES = (
    "^/v1/fleet/((de)?activate-node|send-node-heartbeat|(pull|push)-(messages|object)"
    "|confirm-message-received)$"
)
_LARGEST_REQUEST = 5 * 2**20
# The proxy of a server that was just killed takes a moment to let go of its port.
_SECONDS_FOR_PORT = 5
_SECONDS_TO_LISTEN = 120


class SuperLink(LoggedProcess):
    """Flower's SuperLink, which holds the messages and runs no app."""

    def __init__(self, folder: ServerFolder, address: Address) -> None:
        """Start it on `address`, without waiting. A new certificate follows an edited fleet address."""
        places = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        if not (program := shutil.which(_SUPERLINK, path=places)):
            raise DrodError(
                f"Flower is installed, but its program {_SUPERLINK} is not on PATH. Add its folder."
            )
        self.address = address
        self.scratch = folder.path.absolute() / _SCRATCH_FOLDER
        self.authority_file = folder.path.absolute() / AUTHORITY_FILE
        self.certificate_file = self.scratch / "tls.crt"
        self.key_file = self.scratch / "tls.key"
        self.secret = secrets.token_hex()
        """Without it, no other user of this machine can take up a run and write to the clients."""
        certificate = keys.server_certificate(folder.authority(), folder.address())
        make_private_folder(self.scratch)
        write_private(self.certificate_file, certificate.public)
        write_private(self.key_file, certificate.private)
        write_private(secret_file := self.scratch / "secret", self.secret)
        command = [
            program,
            f"--host={address.host}",
            f"--port={address.port}",
            f"--ssl-ca-certfile={self.authority_file}",
            f"--ssl-certfile={self.certificate_file}",
            f"--ssl-keyfile={self.key_file}",
            "--enable-supernode-auth",
            "--isolation=process",  # leaves running apps to a program that we never start
            f"--superexec-auth-secret-file={secret_file}",
            "--disable-runtime-dependency-installation",
        ]
        environment = OFFLINE_ENVIRONMENT | {
            "FLWR_HOME": str(self.scratch),
            "FLWR_LOG_LEVEL": "WARNING",
            # Either would open a second port, on every interface.
            "FLWR_INTERNAL_GRPC_CONTROL_API": "0",
            "FLWR_INTERNAL_GRPC_FLEET_API": "0",
        }
        super().__init__("Flower's SuperLink", command, self.scratch / "superlink.log", environment)


def find_proxy() -> str:
    """The path of Caddy."""
    if not (program := shutil.which("caddy")):
        raise DrodError(
            "A fleet's server needs Caddy on its public port, and there is no caddy on PATH.\n"
            "Install it with `apt install caddy`, or from conda-forge."
        )
    return program


def require_free_port(listener: Address) -> None:
    """Raise unless `listener` can be bound. Caddy would share a port with another Caddy, and say nothing."""
    family = socket.AF_INET6 if ":" in listener.host else socket.AF_INET
    retrying = Retrying(
        retry=retry_if_exception(lambda error: getattr(error, "errno", None) == errno.EADDRINUSE),
        stop=stop_after_delay(_SECONDS_FOR_PORT),
        wait=wait_fixed(0.2),
        reraise=True,
    )
    try:
        retrying(socket.create_server, listener, family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise DrodError(
            f"Cannot listen on {listener}: {reason}. Free that port, or choose another with --listen."
        ) from error


def await_listener(process: LoggedProcess, address: Address) -> None:
    """Wait until `process` accepts connections on `address`. Raise at once if the process stops."""
    retrying = Retrying(
        retry=retry_if_exception_type(OSError),
        stop=stop_after_delay(_SECONDS_TO_LISTEN),
        wait=wait_fixed(0.05),
        before=lambda _: process.require_running(),
    )
    try:
        retrying(socket.create_connection, (address.host or LOOPBACK, address.port), timeout=1).close()
    except RetryError as error:
        raise DrodError(
            f"{process.title} did not start within {_SECONDS_TO_LISTEN} s. See {process.log}."
        ) from error


def start_proxy(superlink: SuperLink, listener: Address) -> LoggedProcess:
    """Start Caddy on `listener`, without waiting."""
    scratch = superlink.scratch
    write_private(scratch / "caddy.json", json.dumps(_proxy_configuration(superlink, listener), indent=1))
    command = [find_proxy(), "run", "--config", str(scratch / "caddy.json")]
    environment = dict.fromkeys(("XDG_CONFIG_HOME", "XDG_DATA_HOME"), str(scratch))
    return LoggedProcess("The proxy", command, scratch / "proxy.log", environment)


def _proxy_configuration(superlink: SuperLink, listener: Address) -> dict[str, Any]:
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
