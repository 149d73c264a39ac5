"""The clients' processes."""

import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from drod._utils.display import Display
from drod.fleet.folders.reading import ClientFolder
from drod.fleet.processes import Process

_MOST_RESTARTS = 3
_SIGNALLED = 128


class Crew:
    def __init__(self, folders: Mapping[str, ClientFolder], config: Path, display: Display) -> None:
        self._folders, self._config, self._display = folders, config, display
        self._processes: dict[str, Process] = {}
        self._restarts: Counter[str] = Counter()
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            for process in self._processes.values():
                process.ask_to_stop()

    def start(self) -> None:
        for name, folder in self._folders.items():
            # -P, because a file in the working folder must not stand in for a library.
            command: list[str | Path] = [
                sys.executable,
                "-P",
                "-m",
                "drod.fleet.loopback",
                folder.path.absolute(),
                self._config.absolute(),
            ]
            process = Process(f"Client {name}", command, folder.path / "client.log", environment={})
            self._processes[name] = self._cleanup.enter_context(process)

    def watch(self) -> None:
        """Start a client again that was killed. One that failed by itself would only fail again."""
        for name, process in self._processes.items():
            if not (status := process.status()):
                continue
            self._restarts[name] += 1
            if 0 < status <= _SIGNALLED or self._restarts[name] > _MOST_RESTARTS:
                raise process.failure()
            self._display.warn(f"Client {name} was killed, and is started again.")
            process.ask_to_stop()
            process.start()
