"""CUDA graphs: a step's kernels are recorded once, and then launched by one call. Not yet run on a GPU."""

import threading
from collections.abc import Callable

import torch

_capturing = threading.Lock()

Recorder = Callable[[Callable[[], object]], Callable[[], None]]
"""Runs a function once, and returns one that launches its kernels again on the same memory."""


class GraphRecorder:
    """Its graphs share their scratch memory, so they must all run on one stream."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], object]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which waits for the whole device, where other clients are at work.
        with _capturing:
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        graph.replay()
        return graph.replay
