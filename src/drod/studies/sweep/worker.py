"""A process that runs cells one after another. Jobs come on standard input, a line of JSON each."""

import json
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import psutil

from drod._utils.display import Advance, Display
from drod._utils.errors import DrodError
from drod.settings import Settings

_SECONDS_BETWEEN_NOTES = 120.0


class Failure(NamedTuple):
    reason: str
    traceback: str = ""

    @property
    def line(self) -> str:
        return " ".join(self.reason.splitlines())


def attempt(settings: Settings, folder: Path, display: Display) -> Failure | None:
    from drod.runs.simulate import simulate

    try:
        simulate(settings, folder, display)
    except DrodError as error:
        return Failure(str(error))
    except (Exception, SystemExit) as error:  # a fault in a plugin must cost one cell, not the sweep
        return Failure(f"{type(error).__name__}: {error}", traceback.format_exc())
    return None


def serve() -> NoReturn:
    # Replies keep standard output to themselves. What a plugin prints goes to standard error.
    replies = os.fdopen(os.dup(1), "w", encoding="ascii", buffering=1)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    lock = threading.Lock()

    def reply(kind: str, content: object) -> None:
        with lock, suppress(OSError):
            replies.write(json.dumps([kind, content]) + "\n")

    jobs: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(jobs,), daemon=True).start()
    while True:
        settings, folder = json.loads(jobs.get())
        reply("ended", attempt(Settings.model_validate(settings), Path(folder), _Relay(reply)))


def _listen(jobs: "queue.SimpleQueue[bytes]") -> None:
    """The pipe closes however the sweep ends, even by `kill -9`, and this process ends with it."""
    with os.fdopen(os.dup(0), "rb") as pipe:
        for line in pipe:
            jobs.put(line)
    kill_children(os.getpid())
    os._exit(0)  # a checkpoint is replaced atomically, so no moment is a bad one


def kill_children(pid: int) -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()


class _Relay(Display):
    """Passes on warnings, and a sign of life from cells that take minutes."""

    def __init__(self, reply: Callable[[str, object], None]) -> None:
        self._reply = reply

    def warn(self, text: str) -> None:
        self._reply("warning", text)

    @contextmanager
    def progress(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
        noted = time.monotonic()

        def advance(status: str) -> None:
            nonlocal done, noted
            done += 1
            if time.monotonic() - noted >= _SECONDS_BETWEEN_NOTES:
                self._reply("note", f"{title} {done}/{total}. {status}".rstrip())
                noted = time.monotonic()

        yield advance
