"""Threads that work side by side and hand their results back in order."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

import torch

from drod.engine.runtime import Runtime

Job = TypeVar("Job")
Result = TypeVar("Result")

# Enough to keep every worker busy behind a slow job, while memory stays flat in the number of jobs.
_JOBS_AHEAD_PER_WORKER = 2


class Workers:
    """Threads suffice, because the kernels release the interpreter's lock. They share the data for free."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._pool = ThreadPoolExecutor(runtime.workers, "drod", torch.set_num_threads, (runtime.threads,))
        self.stopping = threading.Event()
        """Set when the results are no longer wanted. Long jobs look at it, so that Ctrl-C acts at once."""

    def __enter__(self) -> Self:
        self._threads_before = torch.get_num_threads()
        torch.set_num_threads(self._runtime.threads)
        return self

    def __exit__(self, *_: object) -> None:
        self.stopping.set()
        self._pool.shutdown(cancel_futures=True)
        torch.set_num_threads(self._threads_before)

    def map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        started: deque[Future[Result]] = deque()
        for job in jobs:
            started.append(self._pool.submit(work, job))
            if len(started) > _JOBS_AHEAD_PER_WORKER * self._runtime.workers:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
