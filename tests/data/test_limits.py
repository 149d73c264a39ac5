"""Input past a limit is refused from its size or its header."""

import io
import itertools
import os

import numpy as np
import pytest
from data.samples import load, png, scene, write_images
from PIL import Image

import drod
from drod._utils import machine
from drod._utils.errors import DrodError
from drod.data import pixels
from drod.data.catalog import Encoded
from drod.data.dataset import Fault


def test_a_table_that_would_not_fit_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 10**6)
    (tmp_path / "a.csv").write_text("path,label\n" + "a,b\n" * 1000)
    with pytest.raises(DrodError, match=r"a\.csv needs about 3\.0 MB of memory"):
        load(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "path,label" + ",x" * 2000), ("a.jsonl", "".join(f'{{"{n}": 1}}\n' for n in range(2001)))],
    ids=["csv", "jsonl"],
)
def test_a_table_of_too_many_columns(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(DrodError, match="over 2,000 columns"):
        load(tmp_path / name)


def test_folders_that_all_link_to_each_other(tmp_path):
    write_images(tmp_path, [f"{n}/a.png" for n in range(12)])
    for one, other in itertools.permutations(range(12), 2):
        (tmp_path / f"{one}/to {other}").symlink_to(tmp_path / str(other))
    with pytest.raises(DrodError, match="in over 32 ways"):
        load(tmp_path)


@pytest.mark.parametrize(("size", "fault"), [(2 * 10**10, Fault.TOO_LARGE), (10**8, Fault.DAMAGED)])
def test_a_jpegs_header_before_zeros(tmp_path, size, fault):
    write_images(tmp_path, [f"{'ab'[n % 2]}/{n}.png" for n in range(20)])
    (tmp_path / "a/zeros.jpg").write_bytes(b"\xff\xd8\xff\xe0\x00\x02")
    os.truncate(tmp_path / "a/zeros.jpg", size)
    assert f"a/zeros.jpg ({fault})" in load(tmp_path).warnings[0]


def test_only_a_jpeg_past_the_limit_is_decoded_smaller(monkeypatch):
    Image.fromarray(scene(0, (64, 32))).save(file := io.BytesIO(), "JPEG")
    whole = pixels.upright_rgb(photo := Encoded("", file.getvalue())).image
    monkeypatch.setattr(pixels, "MAX_PIXELS", 2000)
    np.testing.assert_allclose(pixels.upright_rgb(photo).image, whole.reduce(4), atol=40)
    with pytest.raises(pixels.UnreadableError, match="over the limit"):
        pixels.upright_rgb(Encoded("", png(np.asarray(whole))))


def test_a_line_break_in_a_name_stays_on_its_line(tmp_path):
    write_images(tmp_path, [f"{'ab'[n % 2]}/{n}.png" for n in range(20)])
    for name in ("a/one\nNo warnings.png", "b/two\n.md"):
        (tmp_path / name).touch()
    found = drod.inspect(tmp_path)
    assert "a/one\\nNo warnings.png" in found.warnings[0]
    assert "\n" not in "".join([*found.notes, *found.warnings])
