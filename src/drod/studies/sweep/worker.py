"""A process that runs cells one after another. Jobs come on standard input, a line of JSON each."""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from drod._utils.display import Advance, Display
from drod._utils.errors import DrodError
from drod.results.schema import RESULTS_FILE
from drod.settings import Settings

_SECONDS_BETWEEN_NOTES = 120.0


class Failure(NamedTuple):
    reason: str
    traceback: str = ""

    @property
    def line(self) -> str:
        return " ".join(self.reason.splitlines())


def attempt(settings: Settings, folder: Path, display: Display) -> Failure | None:
    from drod.learners import learner_for
    from drod.runs.driver import MethodChanged
    from drod.runs.folder import discard_progress
    from drod.runs.simulator import simulate

    try:
        try:
            simulate(learner_for(settings), settings, folder, display)
        except MethodChanged:
            if (folder / RESULTS_FILE).exists():
                raise
            display.warn("A plugin of this unfinished cell has changed, so the cell starts again.")
            discard_progress(folder)
            simulate(learner_for(settings), settings, folder, display)
    except DrodError as error:
        return Failure(str(error))
    except (Exception, SystemExit) as error:  # a fault in a plugin must cost one cell, not the sweep
        return Failure(f"{type(error).__name__}: {error}", traceback.format_exc())
    return None


def serve() -> None:
    # Replies keep standard output to themselves. What a plugin prints goes to standard error.
    replies = os.fdopen(os.dup(1), "w", encoding="ascii", buffering=1)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    lock = threading.Lock()

    def reply(kind: str, content: object) -> None:
        with lock, suppress(OSError):
            replies.write(json.dumps([kind, content]) + "\n")

    # Read only between cells: on Windows, a thread that is blocked on standard input can deadlock imports.
    for job in sys.stdin.buffer:
        settings, folder = json.loads(job)
        reply("ended", attempt(Settings.model_validate(settings), Path(folder), _Relay(reply)))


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
