"""Programs that run beside us, and end when we do, even if we are killed."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from drod._utils.errors import DrodError
from drod._utils.files import cannot_write
from drod.fleet.folders.address import LOOPBACK, Address

_TETHER = Path(__file__).with_name("tether.py")
_SECONDS_TO_LISTEN = 120
_LOG_TAIL = 4096


class Process:
    def __init__(
        self, title: str, command: Sequence[str | Path], log: Path, environment: Mapping[str, str]
    ) -> None:
        self._title, self._command, self._log, self._environment = title, command, log, environment
        self.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.ask_to_stop()
        self._tether.wait()

    def start(self) -> None:
        try:
            log = self._log.open("wb")
        except OSError as error:
            raise cannot_write(self._log, error) from error
        with log:
            self._tether = subprocess.Popen(
                [sys.executable, "-I", "-S", _TETHER, *self._command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**os.environ, **self._environment},
                start_new_session=True,  # Ctrl-C is ours to act on
            )

    def ask_to_stop(self) -> None:
        assert self._tether.stdin
        self._tether.stdin.close()

    def status(self) -> int | None:
        """None while it runs. Above 128 if a signal ended it."""
        return self._tether.poll()

    def failure(self) -> DrodError:
        lines = self._log.read_bytes()[-_LOG_TAIL:].decode(errors="replace").strip().splitlines()
        last_words = f": {lines[-1][:300]}" if lines else "."
        return DrodError(
            f"{self._title} has stopped{last_words}\n"
            f"{self._log} has its log. The same command goes on from the last whole round."
        )

    def require_running(self) -> None:
        if self.status() is not None:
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
