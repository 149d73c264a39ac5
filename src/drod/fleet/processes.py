"""The fleet's child processes (the SuperLink, Caddy, local clients and exports), each with a log."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from drod._utils.errors import DrodError
from drod._utils.files import cannot_write
from drod._utils.processes import ChildProcess

_LOG_TAIL = 4096
_LONGEST_LOG = 10 * 2**20


class LoggedProcess(ChildProcess):
    """A child process whose output is added to the file `log`. `title` names it in errors."""

    def __init__(
        self, title: str, command: Sequence[str | Path], log: Path, environment: Mapping[str, str]
    ) -> None:
        self.title = title
        self.log = log
        try:
            if log.exists() and log.stat().st_size > _LONGEST_LOG:
                log.replace(log.with_suffix(".old.log"))
            file = log.open("ab")
        except OSError as error:
            raise cannot_write(log, error) from error
        self._log_start = file.tell()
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
        """The error to raise once the process has stopped, with the last line of its log."""
        own = self.log.read_bytes()[self._log_start :]
        lines = own[-_LOG_TAIL:].decode(errors="replace").strip().splitlines()
        last_line = f": {lines[-1][:300]}" if lines else "."
        return DrodError(
            f"{self.title} has stopped{last_line}\n"
            f"{self.log} has its log. The same command goes on from the last whole round."
        )

    def require_running(self) -> None:
        if self.process.poll() is not None:
            raise self.failure()
