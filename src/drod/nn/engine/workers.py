"""A thread pool that returns its results in the order of the jobs."""

import ctypes
import platform
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Self, TypeVar

import torch

from drod._utils.errors import DrodError
from drod.nn.engine.runtime import Runtime

Job = TypeVar("Job")
Result = TypeVar("Result")

# Enough to keep every worker busy behind a slow job, while memory stays flat in the number of jobs.
_JOBS_AHEAD_PER_WORKER = 2


class Workers:
    """Threads suffice, because the kernels release the interpreter's lock, and they share the data for free.

    On a GPU each has a stream of its own, so that the small kernels of several clients overlap.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._main_stream = (
            torch.cuda.current_stream(runtime.device) if runtime.device.type == "cuda" else None
        )
        self._pool = ThreadPoolExecutor(runtime.workers, "drod", self._start_thread)
        self.stopping = threading.Event()
        """Set when the results are no longer wanted. Long jobs look at it, so that Ctrl-C acts at once."""

    def __enter__(self) -> Self:
        _keep_freed_memory()
        self._restore = ExitStack()
        self._restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(self._runtime.threads)
        if self._main_stream:
            # By default cuDNN rounds float32 convolutions' inputs to TF32's 10 bits.
            convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
            self._restore.callback(setattr, convolutions, "fp32_precision", convolutions.fp32_precision)
            convolutions.fp32_precision = "ieee"
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.stopping.set()
        self._pool.shutdown(cancel_futures=True)
        self._restore.close()
        if isinstance(error, torch.OutOfMemoryError):
            raise DrodError(
                "The GPU ran out of memory. Lower runtime.workers or free the card, and repeat the command "
                "to resume. A new run can also lower train.batch, data.image_size or model.width."
            ) from error

    def map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        started: deque[Future[Result]] = deque()
        for job in jobs:
            started.append(self._pool.submit(self._run, work, job))
            if len(started) > _JOBS_AHEAD_PER_WORKER * self._runtime.workers:
                yield from self._hand_back(started.popleft())
        while started:
            yield from self._hand_back(started.popleft())

    def _start_thread(self) -> None:
        torch.set_num_threads(self._runtime.threads)
        if self._main_stream:
            torch.cuda.set_stream(torch.cuda.Stream(self._runtime.device))

    def _run(self, work: Callable[[Job], Result], job: Job) -> Result:
        if not self._main_stream:
            return work(job)
        stream = torch.cuda.current_stream(self._runtime.device)
        stream.wait_stream(self._main_stream)
        result = work(job)
        stream.synchronize()
        return result

    def _hand_back(self, future: Future[Result]) -> Iterator[Result]:
        yield future.result()
        if self._main_stream:  # once the result is freed, its worker's stream may reuse the memory
            self._main_stream.synchronize()


def _keep_freed_memory() -> None:
    """By default glibc returns a step's activations to the system, and the next step faults them back in.

    With one arena, what a thread has freed serves the others too.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold, arenas = -1, -2, -3, -8
        values = {trim_threshold: 2**30, top_pad: 2**26, mmap_threshold: 2**25, arenas: 1}
        for parameter, value in values.items():
            ctypes.CDLL(None).mallopt(parameter, value)
