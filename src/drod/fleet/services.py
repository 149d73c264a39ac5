"""The fleet's child processes (the SuperLink, Caddy and local clients), each with a log file."""

import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from drod._utils.errors import DrodError
from drod._utils.files import cannot_write
from drod._utils.processes import ChildProcess
from drod.fleet.folders.address import LOOPBACK, Address

_SECONDS_TO_LISTEN = 120
_LOG_TAIL = 4096


class Service(ChildProcess):
    def __init__(
        self, title: str, command: Sequence[str | Path], log: Path, environment: Mapping[str, str]
    ) -> None:
        self._title, self._log = title, log
        try:
            file = log.open("wb")
        except OSError as error:
            raise cannot_write(log, error) from error
        with file:  # in a session of its own, so that Ctrl-C reaches only this process
            super().__init__(
                command,
                environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def failure(self) -> DrodError:
        lines = self._log.read_bytes()[-_LOG_TAIL:].decode(errors="replace").strip().splitlines()
        last_line = f": {lines[-1][:300]}" if lines else "."
        return DrodError(
            f"{self._title} has stopped{last_line}\n"
            f"{self._log} has its log. The same command goes on from the last whole round."
        )

    def require_running(self) -> None:
        if self.process.poll() is not None:
            raise self.failure()

    def await_listener(self, address: Address) -> None:
        end = time.monotonic() + _SECONDS_TO_LISTEN
        while time.monotonic() < end:
            self.require_running()
            try:
                socket.create_connection((address.host or LOOPBACK, address.port), timeout=1).close()
                return
            except OSError:
                time.sleep(0.05)
        raise DrodError(f"{self._title} did not start within {_SECONDS_TO_LISTEN} s. See {self._log}.")


def free_address() -> Address:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return Address(LOOPBACK, probe.getsockname()[1])
