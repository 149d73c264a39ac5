"""What a real run spends outside its steps: starting, data, merging, checkpoints and evaluation."""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name
from statistics import median
from unittest import mock

import numpy as np

import drod
from benchmarks.federation import random_images
from benchmarks.race import own_process, peak_bytes
from drod.cli.terminal import print_table
from drod.data import load_dataset
from drod.trained.checkpoint import read_checkpoint

PARTS = {
    "Data": [
        "trained.local.state.LocalData.pixels",
        "trained.local.batches.crop_and_flip",
        "trained.local.batches.normalise",
    ],
    "Merging": [
        "nn.merge.Merge.add",
        "nn.merge.Merge.result",
        "trained.rounds.round.check_reply",
        "trained.rounds.training.checked_weights",
    ],
    "Checkpoints": ["trained.checkpoint.snapshot", "trained.checkpoint.write_tensors"],
    "Steps": ["trained.local.trainer.Trainer.step"],
}
_TASKS_RUN = 2


class _EnoughError(Exception):
    pass


class _StopEarly(drod.Display):
    @contextmanager
    def progress(self, title: str, total: int, done: int = 0) -> Iterator[Callable[[str], None]]:
        def advance(status: str) -> None:
            if status.startswith(f"Task {_TASKS_RUN}/"):
                raise _EnoughError

        yield advance


def _profile(settings: drod.Settings, out: Path) -> list[list[str]]:
    """Run one round of each of the first tasks, and scale up to the rounds and tasks of `settings`."""
    spent: Counter[str] = Counter()

    def timed(part: str, function: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            began = time.thread_time()
            result = function(*arguments)
            spent[part] += time.thread_time() - began
            return result

        return call

    with ExitStack() as stack, suppress(_EnoughError):
        for part, names in PARTS.items():
            for name in names:
                stack.enter_context(mock.patch(f"drod.{name}", timed(part, resolve_name(f"drod.{name}"))))
        drod.run(settings, out=out, overrides={"train.rounds": 1}, display=_StopEarly())
    peak, history = peak_bytes(), read_checkpoint(out).history
    tasks = len(history.tasks)
    train = history.seconds["train"] / _TASKS_RUN * tasks * settings.train.rounds
    evaluate = history.seconds["evaluate"] * tasks * (tasks + 1) / (_TASKS_RUN * (_TASKS_RUN + 1))
    return [
        *(
            [part, f"{seconds / spent.total():.1%} of the processor time in rounds"]
            for part, seconds in spent.items()
        ),
        ["Evaluation", f"{evaluate / (train + evaluate):.1%} of a whole run"],
        ["A whole run, scaled up", f"{train + evaluate:,.0f} s"],
        ["Peak memory", f"{peak / 1e9:.2f} GB"],
    ]


def _median_seconds(work: Callable[[], object]) -> str:
    work()
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return f"{median(seconds):.2f} s"


def measure(settings: drod.Settings, data: str | None) -> None:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        if data is None:
            images, labels = random_images(60_000, settings.data.image_size)
            data = f"{scratch}/random.npz"
            np.savez(
                data,
                x_train=images[10_000:],
                y_train=labels[10_000:],
                x_test=images[:10_000],
                y_test=labels[:10_000],
            )
            stack.enter_context(mock.patch.dict("os.environ", DROD_CACHE=scratch))
        settings = drod.load_settings(settings, {"data.source": data})
        show_help = [sys.executable, "-m", "drod", "--help"]
        rows = [
            [
                "drod --help",
                _median_seconds(lambda: subprocess.run(show_help, check=True, capture_output=True)),
            ],
            ["Data from the cache", _median_seconds(lambda: load_dataset(settings.data, drod.Display()))],
        ]
        with own_process() as process:
            rows += process.submit(_profile, settings, Path(scratch, "run")).result()
    print_table(["Part", "Takes"], rows)
