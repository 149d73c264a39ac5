import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from data.samples import data_settings, load, write_images
from PIL import Image
from recorder import Recorder

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.data import cache, class_count

NAMES = [f"{number % 2}/{number}.bmp" for number in range(100)]


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("DROD_CACHE", str(tmp_path / "cache"))
    return lambda: list((tmp_path / "cache").rglob("*.pixels*"))


@pytest.fixture
def photos(tmp_path):
    write_images(tmp_path / "photos", NAMES)
    return tmp_path / "photos"


def decoded_by(source, **options):
    load(source, display := Recorder(), **options)
    return display.advances


def test_content_is_decoded_once_wherever_it_lies(photos, tmp_path):
    assert decoded_by(photos) == 100
    assert decoded_by(photos) == 0
    assert decoded_by(shutil.copytree(photos, tmp_path / "copy")) == 0
    assert decoded_by(photos, image_size=4) == 100
    assert decoded_by(photos, resize="pad") == 100


def test_counting_classes_decodes_nothing(photos, entries):
    assert class_count(data_settings(photos), Display()) == 2
    assert not entries()


@pytest.mark.parametrize("settled_seconds", [-1, 60], ids=["hash recalled", "hash not kept"])
def test_an_edit_that_keeps_size_and_date_is_noticed(photos, monkeypatch, settled_seconds):
    monkeypatch.setattr(cache, "_SETTLED_SECONDS", settled_seconds)
    path = photos / NAMES[0]
    Image.new("RGB", (8, 8), "red").save(path)
    before, stat = load(photos).fingerprint, path.stat()
    Image.new("RGB", (8, 8), "blue").save(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert load(photos).fingerprint != before


def test_a_truncated_entry_is_decoded_again(photos, entries):
    before = load(photos).train.images.copy()
    os.truncate(entries()[0], 1000)
    np.testing.assert_array_equal(load(photos).train.images, before)


def test_a_repaired_file_is_decoded_again(photos):
    (photos / NAMES[-1]).write_bytes(b"broken")
    with pytest.raises(DrodError, match=r"99\.bmp"):
        load(photos, max_skipped=0)
    write_images(photos, NAMES[-1:], seed=1)
    assert not load(photos, max_skipped=0).warnings


@pytest.mark.parametrize("largest_temporary", [0, 2**30])
def test_large_splits_are_mapped_and_equal_those_in_memory(photos, monkeypatch, largest_temporary):
    in_memory = load(photos)
    monkeypatch.setattr(cache, "CHUNK_BYTES", 0)
    monkeypatch.setattr(cache, "_LARGEST_TEMPORARY", largest_temporary)
    monkeypatch.setattr("drod.data.mapped.CHUNK_BYTES", 1000)
    mapped = load(photos)
    assert isinstance(mapped.train.images.base, np.memmap)
    np.testing.assert_array_equal(mapped.train.images, in_memory.train.images)
    np.testing.assert_array_equal(mapped.test.images, in_memory.test.images)


def test_a_small_disk_is_refused_before_decoding(photos, monkeypatch):
    usage = shutil.disk_usage(photos)._replace(free=30_000)  # room for the images, not for their splits
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(DrodError, match=r"Lower data\.image_size, or set DROD_CACHE"):
        load(photos, display := Recorder())
    assert display.advances == 0


def test_an_unusable_cache_folder_is_named(photos, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(DrodError, match="Set DROD_CACHE to another folder"):
        load(photos)


def test_digits_span_black_to_white():
    dataset = load("digits")
    assert dataset.classes == tuple("0123456789")
    assert (len(dataset.train.labels), len(dataset.test.labels)) == (1432, 365)
    assert (dataset.train.images.min(), dataset.train.images.max()) == (0, 255)


def test_importing_the_data_layer_loads_no_heavy_library():
    heavy = "{'torch', 'pyarrow', 'PIL', 'huggingface_hub', 'bs4'}"
    script = f"import sys, drod.data; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
