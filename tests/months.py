"""Tiny runs on images whose class is their colour, shared by the tests of finished runs."""

import numpy as np
from PIL import Image

import drod

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 220, 30),
    "blue": (30, 30, 220),
    "yellow": (220, 220, 30),
    "青緑": (30, 220, 220),
    "[bold]pink": (220, 30, 220),
}
FIRST, LATER = list(COLOURS)[:4], list(COLOURS)[4:]
TINY = {
    "train.recalibrate": False,
    "data.image_size": 4,
    "data.tasks": 2,
    "model.width": 4,
    "fleet.budgets": [1, 0.25],
    "fleet.clients": [1, 1],
    "method.geometry": "width",
    "continual.buffer": 24,
    "train.rounds": 1,
    "runtime.device": "cpu",
    "runtime.precision": "fp32",
    "runtime.kernels": "reference",
    "runtime.cores": 1,
}


def write_colours(root, names, seed=0, train=12, test=4):
    rng = np.random.default_rng(seed)
    for split, count in (("train", train), ("test", test)):
        for name in names:
            for number in range(count):
                (root / split / name).mkdir(parents=True, exist_ok=True)
                pixels = (COLOURS[name] + rng.integers(-30, 30, (4, 4, 3))).astype(np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{seed}-{number}.png")
    return root


def train(data, out, overrides=None):
    return drod.run("demo", data=data, out=out, overrides=TINY | (overrides or {}))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
