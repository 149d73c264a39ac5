"""What the checks of the data add to decoding it, in processor time."""

import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from drod._utils.display import Display
from drod.cli.terminal import print_table
from drod.data import load, load_dataset, thumbnails
from drod.data.checks import leaks
from drod.data.checks.copies import Copies
from drod.data.checks.source import Decoded
from drod.data.dataset import SIGNATURE
from drod.data.formats import open_source
from drod.settings.data import DataSettings

_COUNTS = (2_000, 20_000)


def measure(source: str | None, repeats: int) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for count in () if source else _COUNTS:
            _write_photos(Path(scratch, str(count)), count)
        for name in [source] if source else [str(Path(scratch, str(count))) for count in _COUNTS]:
            settings = DataSettings(source=name)
            images = sum(len(part.labels) for part in open_source(settings, Display()).parts())
            laps = [(_load_unchecked(settings), _load(settings)) for _ in range(repeats)]
            alone, checked = np.min(laps, axis=0)
            rows.append([f"{images:,}", f"{alone:.2f}", f"{checked:.2f}", f"{checked / alone - 1:.0%}"])
    print_table(["Images", "Unchecked, seconds", "With the checks", "Added"], rows)


def _write_photos(root: Path, count: int) -> None:
    """Smooth random pictures with grain, as JPEG files of 128×96. One in ten repeats a scene."""
    rng = np.random.default_rng(0)
    grain = rng.integers(0, 16, (96, 128, 3), np.uint8)
    for number in range(count):
        if number % 10 != 1:
            scene = Image.fromarray(rng.integers(0, 240, (6, 8, 3), np.uint8)).resize((128, 96))
            folder = root / str(rng.integers(20))
            folder.mkdir(parents=True, exist_ok=True)
        photo = np.minimum(scene, 239) + np.roll(grain, number, axis=1)
        Image.fromarray(photo).save(folder / f"{number}.jpg")


def _load_unchecked(settings: DataSettings) -> float:
    """Without the thumbnails, the search for copies and the checks of cropping, flipping and contrast."""

    def no_copies(decoded: Decoded, reader: int) -> Copies:
        images = np.arange(len(decoded.rows))
        return Copies(images, images, np.zeros(len(images), SIGNATURE))

    with (
        mock.patch.object(thumbnails, "reduce", new=lambda *_: None),  # noqa: PT008 (a mock keeps its calls)
        mock.patch.object(thumbnails, "of_reduced", return_value=0),
        mock.patch.object(leaks, "copies_in", new=no_copies),
        mock.patch.object(load, "signal_warnings", return_value=[]),
    ):
        return _load(settings)


def _load(settings: DataSettings) -> float:
    """List, hash, decode and split the images, with an empty cache."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, DROD_CACHE=folder):
        start = time.process_time()
        load_dataset(settings, Display())
        return time.process_time() - start
