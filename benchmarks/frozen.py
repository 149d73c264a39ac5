"""A run of frozen encoders against ONNX Runtime alone, and how its cost follows images, clients and classes.

Each row is a process of its own on one core, and counts processor time, which other programs disturb least.
"""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import drod
from benchmarks.resident import resident_peak
from drod._utils.onnx_session import INPUT, open_session
from drod.cli.terminal import print_line, print_table
from drod.data import load_dataset, make_scenario
from drod.frozen import encoders as encoder_files
from drod.frozen.features import as_input, read_encoder

FLEET = {"fleet.clients": [3, 3, 4], "runtime.cores": 1}

_DEFAULT_WIDTHS = (384, 1280, 1024)
_BATCH = 4


def against_onnx_runtime(data: str) -> None:
    """The encoders are converted beforehand, since that happens once. Every other cache starts empty."""
    defaults = drod.load_settings("frozen")
    encoder_files.prepare_all(defaults.model.encoders, defaults.data.image_size, drod.Display())
    with tempfile.TemporaryDirectory() as scratch:
        (cache := Path(scratch, "cache")).mkdir()
        (cache / "encoders").symlink_to(encoder_files.cache_folder())

        def run(name: str) -> tuple[float, int]:
            return _in_own_process(cache, _run, data, Path(scratch, name), FLEET | {"data.tasks": 10})

        cold = run("cold")
        settings = drod.read_results(Path(scratch, "cold")).config
        rows = {
            "ONNX Runtime alone, on decoded images": _in_own_process(cache, _bare, settings),
            "Decoding the images alone": _in_own_process(Path(scratch, "empty"), _decode, settings),
            "Cold, ten tasks": cold,
            "Cached, ten tasks": run("cached"),
        }
    bare = next(iter(rows.values()))[0]
    print_table(
        ["Work", "Processor seconds", "Times the first", "Peak GB"],
        (
            [name, f"{cost:.1f}", f"{cost / bare:.2f}", f"{peak / 1e9:.2f}"]
            for name, (cost, peak) in rows.items()
        ),
    )


def growth() -> None:
    """One task of random images, through cheap stand-ins that are as wide as the default encoders."""
    cases = {
        "5,000 images, 100 classes, 10 clients": (5000, 100, 1),
        "10 times the images": (50_000, 100, 1),
        "10,000 clients": (5000, 100, 1000),
        "1,000 classes": (5000, 1000, 1),
        "4,000 classes, the limit": (8000, 4000, 1),
    }
    rows, rng = [], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        encoders = [_stand_in(Path(scratch, f"{width}.onnx"), width) for width in _DEFAULT_WIDTHS]
        for index, (name, (images, classes, times)) in enumerate(cases.items()):
            arrays = {}
            for split, count in (("train", images), ("test", max(1000, classes))):
                arrays[f"x_{split}"] = rng.integers(0, 256, (count, 8, 8, 3), np.uint8)
                arrays[f"y_{split}"] = np.arange(count) % classes
            np.savez(data := Path(scratch, f"{index}.npz"), **arrays)
            own = {"model.encoders": encoders, "fleet.clients": [3 * times, 3 * times, 4 * times]}
            cost, peak = _in_own_process(
                Path(scratch, "cache"), _run, data, data.with_suffix(""), FLEET | own
            )
            rows.append([name, f"{cost:.1f}", f"{peak / 1e9:.2f}"])
    print_table(["Run", "Processor seconds", "Peak GB"], rows)


def measure(data: str | None) -> None:
    growth()
    if data is None:
        print_line("\nGive --photos, a folder of photos, to compare a run with ONNX Runtime alone.")
    else:
        print_line("")
        against_onnx_runtime(data)


def _in_own_process(cache: Path, work: Callable[..., float | None], *arguments: Any) -> tuple[float, int]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_measured, cache, work, *arguments).result()


def _measured(cache: Path, work: Callable[..., float | None], *arguments: Any) -> tuple[float, int]:
    """The seconds that `work` returns, or else all of this process's; and its peak memory in bytes."""
    os.environ["DROD_CACHE"] = str(cache)
    logging.disable(logging.WARNING)  # those about random images would bury the tables
    return work(*arguments) or time.process_time(), resident_peak()


def _run(data: str, out: Path, overrides: dict[str, Any]) -> None:
    drod.run("frozen", data=data, out=out, overrides=overrides)


def _decode(settings: drod.Settings) -> float:
    start = time.process_time()
    load_dataset(settings.data, drod.Display())
    return time.process_time() - start


def _bare(settings: drod.Settings) -> float:
    """Loading each encoder, and running it on the test images and on those of the clients that have it."""
    scenario, seconds = make_scenario(load_dataset(settings.data, drod.Display()), settings), 0.0
    encoders = encoder_files.prepare_all(settings.model.encoders, settings.data.image_size, drod.Display())
    for tier, encoder in enumerate(encoders):
        clients = sum(settings.fleet.clients[: tier + 1])
        own = np.concatenate([rows for task in scenario.shards for rows in task[:clients]])
        content, start = read_encoder(encoder_files.cache_folder(), encoder), time.process_time()
        session = open_session(content, threads=1)
        seconds += time.process_time() - start
        scored = np.arange(len(scenario.scored_labels))
        for images, rows in ((scenario.images, own), (scenario.scored_images, scored)):
            for first in range(0, len(rows), _BATCH):
                inputs, start = as_input(images[rows[first : first + _BATCH]]), time.process_time()
                session.run(None, {INPUT: inputs})
                seconds += time.process_time() - start
    return seconds


def _stand_in(path: Path, width: int) -> str:
    import onnx

    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 18]>
        stand_in (float[N, 3, 8, 8] x) => (float[N, {width}] y) {{
            row = Flatten(x)
            projected = MatMul(row, weights)
            y = Sin(projected)
        }}""")
    weights = np.random.default_rng(width).normal(size=(3 * 8 * 8, width)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(model, path)
    return str(path)


if __name__ == "__main__":
    measure(*sys.argv[1:] or [None])
