"""The datasets that go by a name instead of a path."""

from pathlib import Path

import numpy as np

from drod._utils.display import Display
from drod._utils.hub import hub_file
from drod.data.catalog import Catalog, Part, make_catalog
from drod.data.formats import parquet
from drod.settings.data import DataSettings

CLASS_COUNTS = {"cifar100": 100, "cifar10": 10, "digits": 10}
CIFAR100_SUPERCLASSES = 20

_HUB_FOLDERS = {"cifar100": "cifar100", "cifar10": "plain_text"}
_DIGITS_WHITE = 16


def read(settings: DataSettings, display: Display) -> Catalog:
    if settings.source == "digits":
        return _digits()
    files = [_fetch(settings.source, split, display) for split in ("train", "test")]
    return parquet.read(files[0].parent, files, settings.label_column)


def _digits() -> Catalog:
    import sklearn
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.rint(digits.images * (255 / _DIGITS_WHITE)).astype(np.uint8)
    labels = [str(label) for label in digits.target]
    part = Part(labels, lambda: pixels, files=(), member=f"digits of scikit-learn {sklearn.__version__}")
    return make_catalog("digits", {"train": part})


def _fetch(name: str, split: str, display: Display) -> Path:
    file = f"{_HUB_FOLDERS[name]}/{split}-00000-of-00001.parquet"
    hint = "Pass a local copy with --data PATH: a folder of its Parquet files, or the official archive."
    return hub_file(f"uoft-cs/{name}", file, "dataset", display, hint)
