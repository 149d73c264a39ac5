"""The built-in datasets: CIFAR-10, CIFAR-100 and the digits."""

from pathlib import Path

from drod._utils.display import Display
from drod._utils.hub import hub_file
from drod.data.catalog import Catalog
from drod.data.formats import npz, parquet
from drod.settings.data import DataSettings

CLASS_COUNTS = {"cifar100": 100, "cifar10": 10, "digits": 10}
CIFAR100_SUPERCLASSES = 20

_HUB_FOLDERS = {"cifar100": "cifar100", "cifar10": "plain_text"}
# "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak (UCI, CC BY 4.0).
_DIGITS = Path(__file__).with_name("digits.npz")


def read(settings: DataSettings, display: Display) -> Catalog:
    if settings.source == "digits":
        return npz.read(_DIGITS)
    files = [_fetch(settings.source, split, display) for split in ("train", "test")]
    return parquet.read(files[0].parent, files, settings)


def _fetch(name: str, split: str, display: Display) -> Path:
    file = f"{_HUB_FOLDERS[name]}/{split}-00000-of-00001.parquet"
    hint = "Pass a local copy with --data PATH: a folder of its Parquet files, or the official archive."
    return hub_file(f"uoft-cs/{name}", file, "dataset", display, hint)
