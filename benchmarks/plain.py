"""Plain PyTorch as a contender: the steps of a round, in each of the ways that one would make them fast."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.federation import InTurn
from benchmarks.race import Contender
from drod import Settings
from drod.nn.engine.runtime import choose_runtime, has_bf16

BASELINE = "plain fp32"


class Tuning(NamedTuple):
    device: torch.device
    is_tuned: bool = False
    """Channels-last, and autocast where there is bf16."""
    is_compiled: bool = False
    is_side_by_side: bool = False
    """Whether each core trains a client of its own. Otherwise all work on one."""

    def placed(self, thing: nn.Module | torch.Tensor) -> nn.Module | torch.Tensor:
        return thing.to(
            self.device, memory_format=torch.channels_last if self.is_tuned else torch.contiguous_format
        )

    def compiled(self, network: nn.Module) -> nn.Module:
        return torch.compile(network, dynamic=False) if self.is_compiled else network

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.is_tuned and has_bf16(self.device))


Step = Callable[[int, int], None]
"""Trains the first tier for one step, on a client of the second."""
NewClient = Callable[[Settings, Tuning], Step]


def plain_contenders(new_client: NewClient, settings: Settings, steps: int) -> dict[str, Contender]:
    """Each client takes so many `steps`."""
    device = choose_runtime(settings).device
    tuned = Tuning(device, is_tuned=True)
    tunings = {
        BASELINE: Tuning(device),
        "autocast, channels-last" if has_bf16(device) else "channels-last": tuned,
        "torch.compile": tuned._replace(is_compiled=True),
    }
    if device.type == "cpu":
        tunings |= {
            f"{name}, a client on each core": tuning._replace(is_side_by_side=True)
            for name, tuning in tunings.items()
            if tuning.is_tuned
        }
    return {name: partial(_rounds, new_client, settings, steps, tuning) for name, tuning in tunings.items()}


def _rounds(new_client: NewClient, settings: Settings, steps: int, tuning: Tuning) -> Iterator[object]:
    runtime, budgets = choose_runtime(settings), settings.fleet.budgets
    workers = runtime.workers if tuning.is_side_by_side else 1
    threads = runtime.workers * runtime.threads // workers
    torch.set_num_threads(threads)
    idle: SimpleQueue[Step] = SimpleQueue()

    def train(own: int, steps: int) -> None:
        step = idle.get()
        for tier in InTurn().draw_tiers(own, budgets, steps, None):
            step(tier, own)
        idle.put(step)

    for _ in range(workers):
        idle.put(new_client(settings, tuning))
    # The networks share their code, and each needs its own graph.
    torch.compiler.config.recompile_limit = 64
    for own in range(len(budgets)):
        for _ in range(workers):
            train(own, len(budgets))
    with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=[threads]) as pool:
        while True:
            yield
            list(pool.map(partial(train, steps=steps), settings.fleet.members().values()))
