"""One file must not stop everything."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from data.samples import load, noise, save, write_scenes
from PIL import Image

import drod
from drod._utils.errors import DrodError


@pytest.fixture
def photos(tmp_path):
    write_scenes(tmp_path, range(30))
    return tmp_path


def test_a_few_unreadable_files_are_named_and_change_nothing_else(photos):
    clean = load(photos)
    (photos / "cat/0 empty.jpg").touch()
    (photos / "dog/gone.jpg").symlink_to("nowhere")
    dataset = load(photos)
    assert dataset.fingerprint == clean.fingerprint
    np.testing.assert_array_equal(dataset.train.images, clean.train.images)
    assert "cat/0 empty.jpg (damaged" in dataset.warnings[0]
    assert "dog/gone.jpg (missing" in dataset.warnings[0]
    with pytest.raises(DrodError, match=r"Cannot read cat/0 empty\.jpg"):
        load(photos, max_skipped=0)


def test_many_unreadable_files_stop_a_run_but_not_an_inspection(photos):
    for number in range(5):
        (photos / f"cat/bad{number}.jpg").write_text("<html>404</html>")
    with pytest.raises(DrodError, match=r"5 of 35, more than data\.max_skipped"):
        load(photos)
    found = drod.inspect(photos)
    assert (len(found.unreadable), found.warnings[0][:16]) == (5, "A run would stop")


def test_a_class_that_has_lost_every_image_stops_the_run(photos):
    (photos / "emu").mkdir()
    (photos / "emu/a.jpg").touch()
    with pytest.raises(DrodError, match="readable: emu"):
        load(photos)


@pytest.mark.parametrize(
    ("lost", "images", "warning"),
    [(2, 31, "lack their last"), (40, 31, "lack their last"), (5000, 30, "unreadable")],
)
def test_a_jpeg_that_ends_early_is_read_if_little_is_lost(photos, lost, images, warning):
    save(path := photos / "cat/cut.jpg", noise(1, size=128)[0])
    path.write_bytes(path.read_bytes()[:-lost])
    dataset = load(photos)
    assert len(dataset.train.labels) + len(dataset.test.labels) == images
    assert warning in dataset.warnings[0]
    assert "cat/cut.jpg" in dataset.warnings[0]


@pytest.mark.parametrize("name", ["a.heic", "a.HIF"])
def test_heic_is_read_upright(tmp_path, name):
    write_scenes(tmp_path / "train", range(4))
    (tmp_path / "test/cat").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("files") / "red_above_blue.heic", tmp_path / "test/cat" / name)
    (image,) = load(tmp_path).test.images
    np.testing.assert_allclose(image[[0, -1], 0], [[200, 30, 30], [30, 30, 200]], atol=4)


def test_the_heic_decoder_is_loaded_only_for_a_heic_file(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "photo.png")
    (tmp_path / "video.mp4").write_bytes(b"\0\0\0\x18ftypmp42" + bytes(32))
    heic = Path(__file__).with_name("files") / "red_above_blue.heic"
    program = """
import pathlib, sys
from drod.data.pixels import looks_like_an_image
for name in sys.argv[1:]:
    print(looks_like_an_image(pathlib.Path(name)), any("_heif" in module for module in sys.modules))
"""
    command = [sys.executable, "-c", program, tmp_path / "photo.png", tmp_path / "video.mp4", heic]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ["True False", "False False", "True True"]
