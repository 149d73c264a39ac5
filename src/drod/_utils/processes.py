"""Child processes that end when their parent does, even if the parent is killed.

Each child gets a watchdog, which is this file run as a script. It waits on a pipe from the parent, which the
system closes however the parent ends. So that it starts quickly, this file imports nothing from drod.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

_SECONDS_TO_STOP = 3


class ChildProcess:
    def __init__(self, command: Sequence[str | Path], environment: Mapping[str, str], **options: Any) -> None:
        """Start `command`. `environment` adds to this process's, and `options` go to `subprocess.Popen`."""
        self.process = subprocess.Popen(command, env={**os.environ, **environment}, **options)
        self._watchdog = subprocess.Popen(
            [sys.executable, "-P", __file__, str(self.process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env={**os.environ, **same_import_path()},
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def ask_to_stop(self) -> None:
        """Have the child and its descendants ended, without waiting for that."""
        assert self._watchdog.stdin
        self._watchdog.stdin.close()

    def stop(self) -> None:
        self.ask_to_stop()
        with suppress(subprocess.TimeoutExpired):  # the watchdog itself may have been killed
            self.process.wait(2 * _SECONDS_TO_STOP)
        self.process.kill()
        self.process.wait()
        self._watchdog.wait()


def same_import_path() -> dict[str, str]:
    """The environment in which another Python process imports the same packages as this one."""
    return {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}


def _watch(pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Windows, Ctrl-C reaches every process of the console
    with suppress(psutil.Error):  # the child has ended already
        child = psutil.Process(pid)
        sys.stdin.read()
        running = [child, *child.children(recursive=True)]
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for process in running:
                with suppress(psutil.Error):
                    end(process)
            _, running = psutil.wait_procs(running, _SECONDS_TO_STOP)


if __name__ == "__main__":
    _watch(int(sys.argv[1]))
