"""Runs and parts of runs that are small enough to make by the dozen."""

import threading
from contextlib import contextmanager

import numpy as np
import torch
from recorder import Recorder

import drod
from drod.methods.clock import Clock
from drod.methods.continual import Batch, Classes
from drod.methods.experiment import assemble
from drod.nn.engine import choose_runtime
from drod.nn.model import GlobalModel
from drod.nn.tensors import prefixed
from drod.trained.local import ClientState, Responder, Shard
from drod.trained.messages import Request
from drod.trained.model import read_model

CLASSES = 6
TINY = {
    "train.recalibrate": False,
    "data.tasks": 3,
    "model.width": 4,
    "fleet.clients": [1, 1, 1],
    "continual.buffer": 30,
    "train.rounds": 2,
    "train.batch": 8,
    "runtime.device": "cpu",
    "runtime.precision": "fp32",
    "runtime.cores": 1,
}


def write_patterns(path, seed=0, per_class=24):
    """Each class is a fixed 8×8 pattern under noise."""
    rng = np.random.default_rng(seed)
    patterns = rng.integers(40, 216, (CLASSES, 8, 8, 3))
    arrays = {}
    for split, count in (("train", per_class), ("test", 10)):
        labels = np.repeat(np.arange(CLASSES), count)
        arrays[f"x_{split}"] = (patterns[labels] + rng.integers(-40, 40, (len(labels), 8, 8, 3))).astype(
            np.uint8
        )
        arrays[f"y_{split}"] = labels
    np.savez(path, **arrays)
    return path


def run(data, out, overrides=None, display=None):
    given = overrides or {}
    of_recipe = {"train.recalibrate": given.get("method.recipe", "paper") != "paper"}
    return drod.run("demo", data=data, out=out, overrides=TINY | of_recipe | given, display=display)


def final_tensors(folder):
    return read_model(folder).model.to_tensors()


def same_tensors(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def measured(results):
    return results.fleet, results.tiers


class Notes(Recorder):
    """Counts a run's rounds, and can press Ctrl-C after so many."""

    def __init__(self, stop_after=None):
        super().__init__()
        self.rounds, self.stop_after = 0, stop_after

    @contextmanager
    def progress(self, title, total, done=0):
        def advance(status):
            self.rounds += title == "Round"
            if self.rounds == self.stop_after:
                raise KeyboardInterrupt

        yield advance


class Bench:
    """The parts of a run, for tests that play the server or a client by hand."""

    def __init__(self, overrides=None):
        self.experiment = assemble(drod.load_settings("demo", TINY | (overrides or {})))
        self.settings = self.experiment.settings
        self.runtime = choose_runtime(self.settings)
        self.ladder = self.experiment.ladder(CLASSES)
        self.model = GlobalModel.initial(self.ladder, self.ladder.layouts[0].initial_weights(seed=0))
        self.empty_state = ClientState.empty(self.settings.data.image_size, CLASSES, torch.device("cpu"))

    def client(self):
        return Responder(self.experiment, self.ladder, self.runtime, threading.Event())

    def request(self, tier=0, task=0, round=0, kind="train", extra=None, threshold=0.0):
        tensors = prefixed("weights", self.model.tiers[tier].selection.extract(self.model.weights))
        for index in range(tier, len(self.model.tiers)):
            tensors |= prefixed(f"statistics/{index}", self.model.tiers[index].statistics)
        clock = Clock(task, round, self.settings.train.rounds, elapsed=0)
        return Request(
            kind, tier, clock, classes(2 * task, 2 * task + 2), tier, tensors | (extra or {}), threshold
        )


def classes(old, seen, total=CLASSES):
    return Classes(old, seen, (torch.arange(total) >= old) & (torch.arange(total) < seen))


def shard(labels, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (len(labels), 8, 8, 3), dtype=np.uint8)
    return Shard(torch.from_numpy(pixels), np.arange(len(labels)), np.asarray(labels, dtype=np.int64))


def random_batch(count, seed=0, size=8):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(count, 3, size, size, generator=generator)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    return Batch(images, labels, (count,), classes(0, CLASSES), torch.zeros(CLASSES))
