"""A grid whose cells train in a moment, and a plugin that misbehaves on request."""

import sys
import time

import tomli_w

DROD = [sys.executable, "-m", "drod"]
TINY = {
    "train.recalibrate": False,
    "model.width": 4,
    "data.tasks": 2,
    "train.rounds": 1,
    "train.batch": 256,
    "fleet.budgets": [1, 0.25],
    "fleet.clients": [1, 1],
    "runtime.device": "cpu",
    "runtime.kernels": "reference",
}

PLUGIN = '''
import os
import signal
import time
from pathlib import Path

from drod.methods import ServerRule, merge, register
from {helper} import GREETING


@register("moody")
class Moody(ServerRule):
    """Misbehaves in the second task, unless the file `calm` exists. Appends its process's id to `log`."""

    mood: str = "fine"
    calm: str = ""
    log: str = ""

    def aggregate(self, weights, updates, clock, memory):
        print(GREETING)
        if self.log:
            with open(self.log, "a") as log:
                print(os.getpid(), file=log)
        if clock.task == 1 and not (self.calm and Path(self.calm).exists()):
            if self.mood == "raise":
                raise ZeroDivisionError("on purpose")
            if self.mood == "die once":
                Path(self.calm).touch()
            if self.mood.startswith("die"):
                os.kill(os.getpid(), signal.SIGKILL)
            if self.mood == "hang":
                time.sleep(600)
        return merge(weights, updates)
'''


def write_plugin(folder, helper):
    """The plugin imports a file beside it, under a name that no other test has imported."""
    folder.mkdir(exist_ok=True)
    (folder / f"{helper}.py").write_text("GREETING = 'hello from a plugin'\n")
    (path := folder / "moody.py").write_text(PLUGIN.format(helper=helper))
    return path


def write_grid(path, settings=None, **table):
    path.write_text(tomli_w.dumps({"base": "demo", **table, "settings": TINY | (settings or {})}), "utf-8")
    return path


def wait_until(condition):
    deadline = time.monotonic() + 300  # only so that a fault ends the test
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
