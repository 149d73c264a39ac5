"""Runs cells in worker processes on this machine.

A pool from the standard library would not do: one killed worker breaks every job in it, its workers
outlive a killed parent, and it imports the caller's script again.
"""

import json
import queue
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from drod._utils.display import Display
from drod._utils.machine import usable_cores
from drod._utils.processes import ChildProcess, same_import_path
from drod.settings import Settings
from drod.settings.learners import is_unused
from drod.studies.sweep.cells import Cell
from drod.studies.sweep.worker import Failure

# Ctrl-C reaches the whole process group. The sweep answers it, by ending its workers.
_BOOT = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from drod.studies.sweep.worker import serve; serve()"
)
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Share(NamedTuple):
    """One worker's part of the machine."""

    cores: int
    gpu: int | None

    def applied_to(self, settings: Settings) -> Settings:
        """Fill in what the settings leave to us. A number of cores or a GPU that they name is kept."""
        chosen: dict[str, Any] = {}
        if settings.runtime.cores == "auto":
            chosen["cores"] = self.cores
        if (
            settings.runtime.device in ("auto", "cuda")
            and self.gpu is not None
            and not is_unused("runtime.device", settings)
        ):
            chosen["device"] = f"cuda:{self.gpu}"
        return settings.model_copy(update={"runtime": settings.runtime.model_copy(update=chosen)})


def divide_machine(jobs: int, cores: int, gpus: Sequence[int]) -> list[Share]:
    each, spare = divmod(cores, jobs)
    return [
        Share(max(1, each + (job < spare)), gpus[job % len(gpus)] if gpus else None) for job in range(jobs)
    ]


def run_locally(
    cells: Sequence[Cell], jobs: int, display: Display
) -> Generator[tuple[Cell, Failure | None], None, None]:
    """Yield each cell as it ends. Closing the generator ends the workers."""
    from drod.nn.engine.runtime import usable_gpus

    waiting = deque(cells)
    events: _Events = queue.SimpleQueue()
    running: dict[_Worker, Cell] = {}
    warned: set[str] = set()

    def start_next(worker: _Worker) -> None:
        running[worker] = waiting.popleft()
        worker.start(running[worker])

    try:
        for share in divide_machine(min(jobs, len(cells)), usable_cores(), usable_gpus()):
            start_next(_Worker(share, events))
        while running:
            worker, kind, content = events.get()
            if (cell := running.get(worker)) is None:
                continue
            if kind == "note":
                display.note(f"{cell.folder.name}: {content}")
            elif kind == "warning" and content not in warned:
                warned.add(content)
                display.warn(f"{cell.folder.name}: {content}")
            elif kind == "ended":
                failure = Failure(*content) if content else None
                if failure or not waiting:  # a failure may have left the process, or its GPU, in any state
                    worker.stop()
                    del running[worker]
                if waiting:
                    start_next(_Worker(worker.share, events) if failure else worker)
                yield cell, failure
    finally:
        for worker in running:
            worker.stop()


_Events = queue.SimpleQueue[tuple["_Worker", str, Any]]


class _Worker:
    def __init__(self, share: Share, events: _Events) -> None:
        self.share = share
        limits = dict.fromkeys(_THREAD_LIMITS, str(share.cores))
        command, pipe = [sys.executable, "-P", "-c", _BOOT], subprocess.PIPE
        self._child = ChildProcess(command, limits | same_import_path(), stdin=pipe, stdout=pipe)
        self._process = self._child.process
        threading.Thread(target=self._relay, args=(events,), daemon=True).start()

    def start(self, cell: Cell) -> None:
        assert self._process.stdin
        job = [self.share.applied_to(cell.settings).model_dump(mode="json"), str(cell.folder)]
        with suppress(OSError):  # the process is dead, which `_relay` reports
            self._process.stdin.write(json.dumps(job).encode() + b"\n")
            self._process.stdin.flush()

    def stop(self) -> None:
        assert self._process.stdin
        self._child.stop()  # a checkpoint is replaced atomically, so no moment is a bad one
        with suppress(OSError):
            self._process.stdin.close()

    def _relay(self, events: _Events) -> None:
        assert self._process.stdout
        with self._process.stdout as replies:
            for line in replies:
                with suppress(ValueError, TypeError):  # printed at start-up, or cut short by a kill
                    kind, content = json.loads(line)
                    events.put((self, kind, content))
        status = self._process.wait()
        cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        hint = " If memory ran out, lower --jobs." if status == -9 else ""
        events.put((self, "ended", [f"Its worker {cause}.{hint}"]))
