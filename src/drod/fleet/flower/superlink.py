"""Flower's SuperLink, which holds the messages. It listens on loopback alone, and runs no app."""

import os
import secrets
import shutil
import sysconfig

from drod._utils.errors import DrodError
from drod.fleet.flower import OFFLINE_ENVIRONMENT
from drod.fleet.folders import keys
from drod.fleet.folders.address import Address
from drod.fleet.folders.private import make_private_folder, write_private
from drod.fleet.folders.reading import AUTHORITY_FILE, ServerFolder
from drod.fleet.services import Service

_SCRATCH_FOLDER = "running"
_PROGRAM = "flower-superlink"


class SuperLink(Service):
    def __init__(self, folder: ServerFolder, address: Address) -> None:
        """Start it, without waiting. The certificate is made afresh, so it follows an edited address."""
        places = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        if not (program := shutil.which(_PROGRAM, path=places)):
            raise DrodError(
                f"Flower is installed, but its program {_PROGRAM} is not on PATH. Add its folder."
            )
        self.address, self.scratch = address, folder.path.absolute() / _SCRATCH_FOLDER
        self.authority_file = folder.path.absolute() / AUTHORITY_FILE
        self.certificate_file, self.key_file = self.scratch / "tls.crt", self.scratch / "tls.key"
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
