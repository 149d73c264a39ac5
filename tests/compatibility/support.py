"""What the compatibility tests share. All of them use only drod's public interface and its stored files."""

import io
import runpy
import sys
import tomllib
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np

import drod

RELEASED = Path(__file__).with_name("released")
"""What the releases gave. `record.py` and `record_services.py` wrote it."""
PLUGINS = Path(__file__).with_name("plugins")

TINY = {
    "train.recalibrate": False,
    "data.tasks": 2,
    "model.width": 4,
    "fleet.budgets": [1, 0.25],
    "fleet.clients": [1, 1],
    "continual.buffer": 20,
    "train.rounds": 1,
    "train.batch": 8,
    "runtime.device": "cpu",
    "runtime.precision": "fp32",
    "runtime.kernels": "reference",
    "runtime.cores": 1,
}


@cache
def released(name):
    return tomllib.loads((RELEASED / f"{name}.toml").read_text("utf-8"))


def command(*arguments):
    """Run `python -m drod` in this process, and return its output. It must succeed."""
    status, output = 0, io.StringIO()
    with patch.object(sys, "argv", ["drod", *map(str, arguments)]), redirect_stdout(output):
        try:
            runpy.run_module("drod", run_name="__main__")
        except SystemExit as stop:
            status = stop.code or 0
    assert status == 0
    return output.getvalue()


def write_images(path, classes="abcd"):
    """Noisy copies of one 8×8 pattern for each class: 14 to train on, and 4 to score."""
    arrays = {}
    for seed, (split, count) in enumerate((("train", 14), ("test", 4)), start=1):
        # NumPy promises that this older generator's draws never change.
        images = [
            np.random.RandomState(ord(name)).randint(40, 216, (8, 8, 3))
            + np.random.RandomState([ord(name), seed]).randint(-40, 40, (count, 8, 8, 3))
            for name in classes
        ]
        arrays[f"x_{split}"] = np.concatenate(images).astype(np.uint8)
        arrays[f"y_{split}"] = np.repeat(list(classes), count)
    np.savez(path, **arrays)
    return path


def tiny_run(out, overrides, display=None):
    """Two tasks of one round, in which each of two clients takes two steps. The data goes beside `out`."""
    data = write_images(Path(out).with_name("images.npz"))
    of_recipe = {"train.recalibrate": overrides.get("method.recipe", "paper") != "paper"}
    return drod.run("demo", data=data, out=out, overrides=TINY | of_recipe | overrides, display=display)


class StopAfter(drod.Display):
    """Presses Ctrl-C after so many rounds."""

    def __init__(self, rounds):
        self.left = rounds

    @contextmanager
    def progress(self, title, total, done=0):
        def advance(status):
            self.left -= title == "Round"
            if not self.left:
                raise KeyboardInterrupt

        yield advance
