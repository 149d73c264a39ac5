"""The real default encoders. They come from timm, or from files that an earlier run left in the cache."""

import importlib.util
import os
import shutil
from pathlib import Path

import numpy as np
import platformdirs
import pytest

import drod

pytestmark = pytest.mark.slow

# Read on import, before the tests are given a cache of their own and taken off the network.
USERS_CACHE = Path(os.environ.get("DROD_CACHE") or platformdirs.user_cache_dir("drod"), "encoders")
IS_OFFLINE = os.environ.get("HF_HUB_OFFLINE", "0")
NAMES = drod.load_settings("frozen").model.encoders


@pytest.fixture
def default_encoders(tmp_path, monkeypatch):
    monkeypatch.setenv("DROD_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache" / "encoders").mkdir(parents=True)
    cached = [path for name in NAMES if (path := USERS_CACHE / f"{name}.onnx").is_file()]
    if len(cached) < len(NAMES) and not importlib.util.find_spec("timm"):
        pytest.skip(f"Needs the extra timm, or the default encoders in {USERS_CACHE}")
    for path in cached:
        shutil.copy(path, tmp_path / "cache" / "encoders")
    monkeypatch.setenv("HF_HUB_OFFLINE", IS_OFFLINE)
    if IS_OFFLINE == "0":
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)


def test_they_learn_digits_from_a_few_hundred_images_and_export(default_encoders, tmp_path):
    from drod.data import load_dataset

    digits, arrays = load_dataset(drod.load_settings("demo").data, drod.Display()), {}
    for name, split, step in (("train", digits.train, 4), ("test", digits.test, 3)):
        arrays |= {f"x_{name}": split.images[::step], f"y_{name}": split.labels[::step]}
    np.savez(tmp_path / "digits.npz", **arrays)

    results = drod.run("frozen", data=tmp_path / "digits.npz", out=tmp_path / "run")
    assert [tier.features for tier in results.tiers] == [2688, 2304, 1024]
    assert [tier.licence for tier in results.tiers] == ["apache-2.0"] * 3
    assert min(tier.class_il for tier in results.tiers) > 80
    for int8 in (False, True):
        export = drod.export(tmp_path / "run", out=tmp_path / f"{int8}.onnx", int8=int8)
        assert export.agreement > (85 if int8 else 99)
        assert export.file_bytes < results.tiers[0].file_bytes * (0.3 if int8 else 1)
