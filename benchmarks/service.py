"""What a fleet that stays up costs its server: an update of five photos, and the wait for a busy client.

The server's time is that of its own process, Flower's and Caddy's. One client runs, without secure
aggregation, behind a `Relay` that counts its bytes.
"""

import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil

import drod
from benchmarks.relay import Relay
from drod import fleet
from drod.cli.terminal import print_line, print_table
from drod.data import find_images
from drod.fleet.flower.messages import PIECE_BYTES
from drod.fleet.folders.address import free_address
from drod.frozen import encoders as encoder_files
from drod.runs import ONNX_FILE

_CLASSES, _FIRST_PHOTOS, _LATER_PHOTOS = 5, 60, 5
_SECONDS_WAITED = 30
_SECONDS_FOR_LAST_REPLY = 1
_LARGE_BYTES = 1_000_000
_DROD = [sys.executable, "-m", "drod"]


class Running(NamedTuple):
    server: psutil.Process
    client: psutil.Process
    relay: Relay
    client_folder: Path
    log: Path

    def processor_seconds(self) -> float:
        return sum(sum(one.cpu_times()[:2]) for one in (self.server, *self.server.children(recursive=True)))

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            if psutil.STATUS_ZOMBIE in (self.server.status(), self.client.status()):
                raise RuntimeError(self.log.read_text())
            time.sleep(0.05)

    def wait_for_weights(self) -> None:
        """Until a large download has ended."""
        self.wait_until(lambda: self.relay.bytes["down"] > _LARGE_BYTES)
        before = 0
        while (passed := self.relay.bytes["down"]) - before > PIECE_BYTES // 2:
            before = passed
            time.sleep(0.5)

    def wait_for_model(self) -> None:
        def stamp() -> int:
            return path.stat().st_mtime_ns if (path := self.client_folder / ONNX_FILE).exists() else 0

        before = stamp()
        self.wait_until(lambda: stamp() != before)
        time.sleep(_SECONDS_FOR_LAST_REPLY)


@contextmanager
def running(root: Path, preset: str, tier: int, overrides: dict[str, Any]) -> Iterator[Running]:
    """A server and a client that watches the folder `photos` in `root`."""
    with ExitStack() as stack:
        relay = stack.enter_context(closing(Relay(listener := free_address())))
        overrides = overrides | {"privacy.secure_aggregation": False}
        folders = fleet.init(
            root / "fleet", preset, address=str(relay.address), clients={"site": tier}, overrides=overrides
        )
        log = stack.enter_context((root / "log").open("w"))
        serving = ["--out", root / "out", "--listen", str(listener), "--min-photos", str(_LATER_PHOTOS)]
        processes = []
        for command in (
            ["server", root / "fleet", *serving],
            ["client", folders["site"], "--data", root / "photos"],
        ):
            process = subprocess.Popen(
                [*_DROD, "fleet", *command, "--watch"], stdout=log, stderr=log, env=_with_own_cache(root)
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        yield Running(
            *(psutil.Process(process.pid) for process in processes), relay, folders["site"], root / "log"
        )


def updates(drops: list[list[Path]], tier: int, encoders: list[str]) -> tuple[float, float, float]:
    """The medians, over all drops but the first, of processor seconds, bytes up and bytes down."""
    samples = []
    with tempfile.TemporaryDirectory() as scratch:
        copy_photos(drops[0], photos := Path(scratch, "photos"))
        with running(Path(scratch), "frozen", tier, _with_encoders(encoders)) as service:
            service.wait_for_model()
            for drop in drops[1:]:
                before = service.processor_seconds(), *service.relay.bytes.values()
                copy_photos(drop, photos)
                service.wait_for_model()
                after = service.processor_seconds(), *service.relay.bytes.values()
                samples.append([end - start for start, end in zip(before, after, strict=True)])
    seconds, up, down = map(median, zip(*samples, strict=True))
    return seconds, up, down


def whole_run(photos: list[Path], encoders: list[str]) -> float:
    """The processor seconds of `drod run frozen`, with no features in the cache."""
    with tempfile.TemporaryDirectory() as scratch:
        copy_photos(photos, Path(scratch, "photos"))
        settings = [f"--set={key}={value}" for key, value in _with_encoders(encoders).items()]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        command = [*_DROD, "run", "frozen", "--data", "photos", *settings]
        subprocess.run(
            command, cwd=scratch, env=_with_own_cache(Path(scratch)), check=True, capture_output=True
        )
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])


def waiting(photos: list[Path]) -> float:
    """The server's share of a core once the client has the weights for a round that it is slow to finish."""
    with tempfile.TemporaryDirectory() as scratch:
        copy_photos(photos, Path(scratch, "photos"))
        with running(Path(scratch), "laptop", 0, {"train.epochs": 1000, "runtime.cores": 1}) as service:
            service.wait_for_weights()
            before = service.processor_seconds()
            time.sleep(_SECONDS_WAITED)
            return (service.processor_seconds() - before) / _SECONDS_WAITED


def measure(data: str | None, repeats: int) -> None:
    if data is None:
        print_line("Give --photos, a folder of photos, to measure a fleet's updates.")
        return
    drops, settings = draw_drops(Path(data), repeats), drod.load_settings("frozen")
    encoders = list(settings.model.encoders)
    encoder_files.prepare_all(encoders, settings.data.image_size, drod.Display())
    rows = {"The smallest alone": updates(drops, 0, encoders[-1:])}
    rows |= {f"Tier {tier}'s": updates(drops, tier, encoders) for tier in range(len(encoders))}
    print_table(
        ["Encoders", "The server's processor seconds", "Upload, kB", "Download, kB"],
        (
            [name, f"{cost:.2f}", f"{up / 1e3:,.0f}", f"{down / 1e3:,.0f}"]
            for name, (cost, up, down) in rows.items()
        ),
    )
    whole = median(whole_run(drops[0] + drops[1], encoders[-1:]) for _ in range(repeats))
    share = rows["The smallest alone"][0] / whole
    print_line(
        f"A whole run with the smallest takes {whole:.2f} s, and an update's server {share:.2f} of it."
    )
    print_line(f"Waiting {_SECONDS_WAITED} s for a busy client takes {waiting(drops[0]):.1%} of a core.")


def draw_drops(folder: Path, later: int) -> list[list[Path]]:
    """The first photos, and so many `later` drops. Each has equally many of the five largest classes."""
    by_class: dict[str, list[Path]] = {}
    for path in find_images([folder]):
        by_class.setdefault(path.parent.name, []).append(path)
    rng, sizes = random.Random(0), [_FIRST_PHOTOS] + [_LATER_PHOTOS] * later
    classes = [
        rng.sample(paths, sum(sizes) // _CLASSES) for paths in sorted(by_class.values(), key=len)[-_CLASSES:]
    ]
    return [[paths.pop() for paths in classes for _ in range(size // _CLASSES)] for size in sizes]


def copy_photos(photos: list[Path], folder: Path) -> None:
    for photo in photos:
        (target := folder / photo.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy2(photo, target / f"{photo.parent.parent.name}-{photo.name}")


def _with_encoders(encoders: list[str]) -> dict[str, Any]:
    tiers = {"fleet.budgets": [1.0], "fleet.clients": [1]} if len(encoders) == 1 else {}
    return {"model.encoders": encoders} | tiers


def _with_own_cache(root: Path) -> dict[str, str]:
    """An environment whose cache has only the converted encoders."""
    if not (cache := root / "cache").exists():
        cache.mkdir()
        (cache / "encoders").symlink_to(encoder_files.cache_folder())
    return os.environ | {"DROD_CACHE": str(cache)}
