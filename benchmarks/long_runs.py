"""Whole runs with many tasks or a large buffer: time for each task, bytes written, and peak memory."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import psutil

import drod
from benchmarks.federation import random_images
from benchmarks.race import own_process, peak_bytes
from drod.cli.terminal import print_line, print_table
from drod.methods.experiment import assemble
from drod.nn.engine import choose_runtime
from drod.trained.memory import run_bytes

_CLASSES, _TASK_COUNTS = 372, (20, 186)
# Large images and a tiny network, so that the buffer is nearly all of the memory.
_SIDE, _SLOTS = 128, 4000
_TINY = {"data.image_size": _SIDE, "model.width": 2, "model.stem": "imagenet", "fleet.budgets": [1]}


class Cost(NamedTuple):
    seconds: float
    """In rounds and in evaluation."""
    written: int
    """The fewest bytes that were written from one round's end to the next."""
    peak: int


def many_tasks(scratch: Path) -> None:
    data = _write_data(scratch / "classes.npz", _CLASSES, train=10, test=3, side=8)
    settings = drod.load_settings("demo", {"data.source": data, "train.rounds": 1})
    each = {tasks: _run(settings, {"data.tasks": tasks}).seconds / tasks for tasks in _TASK_COUNTS}
    print_table(
        ["Tasks", "Seconds for each", "Times the first"],
        ([str(tasks), f"{one:.2f}", f"{one / each[_TASK_COUNTS[0]]:.2f}"] for tasks, one in each.items()),
    )


def large_buffer(scratch: Path) -> None:
    """Each of two tasks brings as many images as the buffer holds, so it fills and is then refilled."""
    data = _write_data(scratch / "large.npz", classes=4, train=_SLOTS // 2, test=2, side=_SIDE)
    short = {"data.source": data, "data.tasks": 2, "train.rounds": 2, "fleet.clients": [1]}
    settings, size, rows = drod.load_settings("demo", _TINY | short), _SLOTS * 3 * _SIDE**2, []
    _run(settings, {"continual.buffer": 0, "train.rounds": 1})  # fills the cache
    for clients in (10, 1):
        small, large = (
            drod.load_settings(settings, {"fleet.clients": [clients], "continual.buffer": slots})
            for slots in (32 * clients, _SLOTS)
        )
        base, cost = _run(small), _run(large)
        added = size * (1 - small.continual.buffer / _SLOTS)
        ratios = ((cost.peak - base.peak) / added, (_estimate(large) - _estimate(small)) / added)
        rows.append([str(clients), *(f"{ratio:.2f}" for ratio in ratios), f"{cost.written / 1e6:.2f}"])
    print_line(f"A buffer of {size / 1e6:.0f} MB:")
    print_table(["Clients", "Peak, in buffers", "The check's estimate", "MB written in a later round"], rows)


def measure() -> None:
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict("os.environ", DROD_CACHE=scratch):
        many_tasks(Path(scratch))
        large_buffer(Path(scratch))


def _write_data(path: Path, classes: int, train: int, test: int, side: int) -> str:
    images, _ = random_images(classes * (train + test), side)
    labels, first = np.arange(len(images)) % classes, classes * test
    np.savez(
        path, x_train=images[first:], y_train=labels[first:], x_test=images[:first], y_test=labels[:first]
    )
    return str(path)


def _estimate(settings: drod.Settings) -> int:
    experiment, workers = assemble(settings), choose_runtime(settings).workers
    return run_bytes(experiment, experiment.ladder(4).layouts[0], workers, _SLOTS, 2 * _SLOTS)


def _run(settings: drod.Settings, overrides: dict[str, Any] | None = None) -> Cost:
    with own_process() as process:
        return process.submit(_measured, drod.load_settings(settings, overrides)).result()


def _measured(settings: drod.Settings) -> Cost:
    process, totals = psutil.Process(), []
    with tempfile.TemporaryDirectory() as out:
        results = drod.run(
            settings,
            out=Path(out, "run"),
            display=drod.Display(),
            on_round=lambda _: totals.append(process.io_counters().write_chars),
        )
    return Cost(results.seconds.train + results.seconds.evaluate, min(np.diff(totals)), peak_bytes())
