"""Flower's SuperLink, which holds the messages. It listens on loopback alone, and runs no app."""

import os
import secrets
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from drod._utils.errors import DrodError
from drod.fleet.flower import OFFLINE_ENVIRONMENT
from drod.fleet.folders import keys
from drod.fleet.folders.address import Address
from drod.fleet.folders.private import make_private_folder, write_private
from drod.fleet.folders.reading import AUTHORITY_FILE, ServerFolder
from drod.fleet.services import Service

_SCRATCH_FOLDER = "running"
_PROGRAM = "flower-superlink"


@dataclass(frozen=True)
class SuperLink:
    service: Service
    address: Address
    secret: bytes
    """Without it, no other user of this machine can take up a run and write to the clients."""
    scratch: Path
    authority_file: Path
    certificate_file: Path
    key_file: Path


@contextmanager
def running_superlink(folder: ServerFolder, address: Address) -> Iterator[SuperLink]:
    """It may not be listening yet. The certificate is made afresh, so it follows an edited address."""
    places = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if not (program := shutil.which(_PROGRAM, path=places)):
        raise DrodError(f"Flower is installed, but its program {_PROGRAM} is not on PATH. Add its folder.")
    scratch = folder.path.absolute() / _SCRATCH_FOLDER
    authority_file = folder.path.absolute() / AUTHORITY_FILE
    certificate_file, key_file, secret_file = (scratch / name for name in ("tls.crt", "tls.key", "secret"))
    certificate, secret = keys.server_certificate(folder.authority(), folder.address()), secrets.token_hex()
    make_private_folder(scratch)
    write_private(certificate_file, certificate.public)
    write_private(key_file, certificate.private)
    write_private(secret_file, secret)
    command = [
        program,
        f"--host={address.host}",
        f"--port={address.port}",
        f"--ssl-ca-certfile={authority_file}",
        f"--ssl-certfile={certificate_file}",
        f"--ssl-keyfile={key_file}",
        "--enable-supernode-auth",
        "--isolation=process",  # leaves running apps to a program that we never start
        f"--superexec-auth-secret-file={secret_file}",
        "--disable-runtime-dependency-installation",
    ]
    environment = OFFLINE_ENVIRONMENT | {
        "FLWR_HOME": str(scratch),
        "FLWR_LOG_LEVEL": "WARNING",
        # Either would open a second port, on every interface.
        "FLWR_INTERNAL_GRPC_CONTROL_API": "0",
        "FLWR_INTERNAL_GRPC_FLEET_API": "0",
    }
    with Service("Flower's SuperLink", command, scratch / "superlink.log", environment) as service:
        yield SuperLink(
            service, address, secret.encode(), scratch, authority_file, certificate_file, key_file
        )
