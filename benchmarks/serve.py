"""`drod serve`: the cost of an answer, its memory, the page with many photos, and the order of labelling."""

import http.client
import io
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import numpy as np
import psutil
import typer
from PIL import Image

from drod._utils.machine import usable_cores
from drod._utils.onnx_session import INPUT, open_session
from drod.cli.terminal import print_line, print_table
from drod.data import find_images
from drod.data.pixels import square_of
from drod.learners import open_model
from drod.runs.model import chunks
from drod.serving.asking import questions

app = typer.Typer(add_completion=False)
Ask = Callable[..., bytes]


@contextmanager
def _server(model: Path, *options: object) -> Iterator[tuple[Ask, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "drod", "serve", *map(str, (model, "--port", port, *options))]
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def ask(path: str, body: bytes | None = None, **headers: str) -> bytes:
        connection.request("GET" if body is None else "POST", path, body, headers)
        reply = connection.getresponse()
        content = reply.read()
        assert reply.status == 200, content
        return content

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not connection.sock:
                with suppress(ConnectionError):
                    connection.connect()
                time.sleep(0.1)
            yield ask, psutil.Process(process.pid)
        finally:
            process.terminate()


def _milliseconds(work: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    start = time.perf_counter()
    work(*arguments, **keywords)
    return 1000 * (time.perf_counter() - start)


def _bare(model: Path) -> Callable[[bytes], object]:
    """What an application would do itself, with Pillow and ONNX Runtime."""
    session = open_session(model.read_bytes(), usable_cores())
    size = session.get_inputs()[0].shape[-1]

    def answer(content: bytes) -> object:
        image = Image.open(io.BytesIO(content)).convert("RGB")
        side = min(image.size)
        left, top = (image.width - side) // 2, (image.height - side) // 2
        square = image.crop((left, top, left + side, top + side)).resize(
            (size, size), Image.Resampling.BILINEAR
        )
        return session.run(None, {INPUT: np.asarray(square, np.float32).transpose(2, 0, 1)[None] / 255})

    return answer


@app.command()
def latency(photos: Path, models: list[Path], count: int = 200) -> None:
    """A client's wait for an answer against the same work in its own process, on each photo in turn."""
    bodies = [path.read_bytes() for path in find_images([photos])[:count]]
    rows = []
    for model in models:
        bare = _bare(model)
        with _server(model) as (ask, _):
            pairs = [(_milliseconds(bare, body), _milliseconds(ask, "/predict", body)) for body in bodies]
        own, served = (median(times[10:]) for times in zip(*pairs, strict=True))
        rows.append([model.name, f"{own:.2f}", f"{served:.2f}", f"{served / own:.2f}"])
    print_table(["Model", "Bare, ms", "Served, ms", "Ratio"], rows)


@app.command()
def memory(photos: Path, model: Path, requests: int = 100_000) -> None:
    bodies = [path.read_bytes() for path in find_images([photos])[:200]]
    with _server(model) as (ask, process):
        for number in range(1, requests + 1):
            ask("/predict", bodies[number % len(bodies)])
            if number == 1000 or number % (requests // 5) == 0:
                print_line(f"{number:,} requests: {process.memory_info().rss / 1e6:.1f} MB")


@app.command()
def page(photos: Path, model: Path, count: int = 20_000) -> None:
    """The page's requests on `count` copies of `photos`, while the model looks at them and afterwards."""
    files = find_images([photos])
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            shutil.copy(file := files[number % len(files)], Path(folder, f"{number}{file.suffix}"))
        with _server(model, "--photos", folder) as (ask, process):
            start = time.perf_counter()
            meanwhile = []
            while json.loads(ask("/labelling/progress"))["waiting"]:
                meanwhile.append(_milliseconds(ask, "/labelling/screen?queue=label"))
                time.sleep(2)
            print_line(f"Looked at all in {time.perf_counter() - start:.0f} s.")
            times = {"A screen meanwhile": median(meanwhile)}
            for queue in ("label", "unknown"):
                times[f"A screen of {queue}"] = _milliseconds(ask, f"/labelling/screen?queue={queue}")
            screen = json.loads(ask("/labelling/screen?queue=label"))
            ids = [photo["id"] for photo in screen["photos"]]
            times["A photo"] = _milliseconds(ask, f"/labelling/photos/{ids[0]}")
            choice = json.dumps({"photos": ids, "label": "new"}).encode()
            times["A decision"] = _milliseconds(
                ask, "/labelling/decide", choice, **{"Content-Type": "application/json"}
            )
            times["Undoing it"] = _milliseconds(ask, "/labelling/undo", b"")
            print_table(["Request", "ms"], ([name, f"{value:.0f}"] for name, value in times.items()))
            print_line(
                f"Queues: {screen['progress']['sizes']}. Memory: {process.memory_info().rss / 1e6:.0f} MB."
            )


@app.command()
def order(
    run: Annotated[Path, typer.Argument(help="A frozen run, for its smallest encoder.")],
    photos: Annotated[Path, typer.Argument(help="Has train/CLASS and test/CLASS.")],
    seeds: int = 3,
    steps: int = 5,
) -> None:
    """Accuracy against labels. A ridge head begins with two a class, and gets as many more in each step."""
    model = open_model(run)
    tier = model.tier(model.tiers - 1)
    classes = sorted(folder.name for folder in (photos / "train").iterdir())

    def read(split: str) -> tuple[np.ndarray, np.ndarray]:
        files = find_images([photos / split])
        images = np.stack([square_of(file, model.image_size, model.resize) for file in files])
        features = np.concatenate(
            [tier.outputs(some).features for some in chunks(images, np.arange(len(files)))]
        )
        labels = np.array([classes.index(file.parent.name) for file in files])
        return features / np.linalg.norm(features, axis=1, keepdims=True), labels

    (features, labels), (test, test_labels) = read("train"), read("test")
    step = 2 * len(classes)
    rows = []
    for name, pick in _ORDERS.items():
        accuracy = np.zeros((seeds, steps))
        for seed in range(seeds):
            shuffled = np.random.default_rng(seed).permutation(len(labels))
            known = np.concatenate([shuffled[labels[shuffled] == label][:2] for label in range(len(classes))])
            for done in range(steps):
                own, targets = features[known], np.eye(len(classes))[labels[known]]
                head = own.T @ np.linalg.solve(own @ own.T + _PENALTY * np.eye(len(own)), targets)
                accuracy[seed, done] = 100 * np.mean((test @ head).argmax(axis=1) == test_labels)
                left = shuffled[~np.isin(shuffled, known)]
                known = np.concatenate([known, left[pick(features[left] @ head)[:step]]])
        rows.append([name, *(f"{mean:.1f}" for mean in accuracy.mean(axis=0))])
    print_table(["Labels", *(str(step * (done + 1)) for done in range(steps))], rows)


def _least_certain(scores: np.ndarray) -> np.ndarray:
    second, first = np.sort(scores, axis=1)[:, -2:].T
    return np.argsort(first - second)


def _as_the_page(scores: np.ndarray) -> np.ndarray:
    return np.concatenate([question.rows for question in questions(scores)])


_PENALTY = 0.1
_ORDERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "At random": lambda scores: np.arange(len(scores)),
    "Least certain first, one by one": _least_certain,
    "As the page asks": _as_the_page,
}

if __name__ == "__main__":
    app()
