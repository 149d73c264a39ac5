"""Cropping, flipping and scaling must not destroy what tells the classes apart."""

import shutil
from functools import partial

import numpy as np
import pytest
from data.samples import load, noise, save, scene, write_scenes, write_thermal
from PIL import Image

import drod
from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.api import resolve_settings


def chosen(source, **given):
    found = drod.inspect(source, overrides={f"data.{key}": value for key, value in given.items()})
    return {key.removeprefix("data."): value for key, value in found.settings.items()}, " ".join(
        found.warnings
    )


@pytest.mark.parametrize(
    ("size", "resize"), [((96, 36), "stretch"), ((36, 64), "stretch"), ((54, 36), "crop")]
)
def test_wide_images_are_not_cropped_unless_the_user_says_so(tmp_path, size, resize):
    for seed in range(12):
        save(tmp_path / "ab"[seed % 2] / f"{seed}.png", scene(seed, size))
    settings, warnings = chosen(tmp_path)
    assert (settings["resize"], warnings) == (resize, "")
    settings, warnings = chosen(tmp_path, resize="crop")
    assert (settings["resize"], "data.resize" in warnings) == ("crop", resize == "stretch")


def test_mirror_classes_are_found_by_their_images(tmp_path):
    for number, pixels in enumerate(noise(40, size=24) // 2):
        pixels[:, :8] += 120
        save(tmp_path / ("in", "out")[number % 2] / f"{number}.png", pixels[:, :: 1 - 2 * (number % 2)])
    settings, warnings = chosen(tmp_path)
    assert (settings["flip"], warnings) == (False, "")
    settings, warnings = chosen(tmp_path, flip=True)
    assert settings["flip"]
    assert "in and out. Set data.flip=false" in warnings


@pytest.mark.parametrize(
    ("classes", "flip"), [(("Turn left", "turn_right"), False), (("left", "stop"), True)]
)
def test_mirror_classes_are_found_by_their_names(tmp_path, classes, flip):
    write_scenes(tmp_path, range(40), classes)
    assert chosen(tmp_path)[0]["flip"] == flip


@pytest.mark.parametrize(
    ("dtype", "offset"), [(np.uint16, 29_190), (np.int32, -1000), (np.int32, 10**6), (np.float32, 273)]
)
def test_deep_images_get_the_range_that_they_fill(tmp_path, dtype, offset):
    write_thermal(tmp_path, dtype, offset)
    settings, warnings = chosen(tmp_path)
    assert (settings["intensity_range"], warnings) == ([offset, offset + 189], "")
    images = load(tmp_path, image_size=16, intensity_range=settings["intensity_range"]).train.images
    assert (images.min(), images.max()) == (0, 255)
    with pytest.raises(DrodError, match=rf"data\.intensity_range=\[{offset},{offset + 189}\]"):
        load(tmp_path)


def test_a_range_that_the_images_miss_gets_a_warning(tmp_path):
    write_thermal(tmp_path)
    assert "turns black or white" in load(tmp_path, intensity_range=(29_190, 29_220)).warnings[0]


def test_images_that_fill_16_bits_keep_their_high_byte(tmp_path):
    for seed in range(12):
        save(tmp_path / "ab"[seed % 2] / f"{seed}.png", scene(seed)[..., 0].astype(np.uint16) * 257)
    settings, warnings = chosen(tmp_path)
    assert (settings["intensity_range"], warnings) == ([], "")


def test_arrays_on_a_scale_of_their_own_get_it_as_a_setting(tmp_path):
    np.savez(tmp_path / "a.npz", x=noise(20).astype(np.float32) + 500, y=np.arange(20) % 2)
    assert chosen(tmp_path / "a.npz")[0]["intensity_range"] == [500, 755]
    assert load(tmp_path / "a.npz", intensity_range=(500, 1010)).train.images.max() == 128


def write_wide_arrows(root):
    for seed in range(12):
        save(root / ("left", "right")[seed % 2] / f"{seed}.png", scene(seed, (96, 36)))


def test_safeguards_fill_what_a_configuration_leaves_open(tmp_path):
    def resolved(config, has_data=True):
        data = resolve_settings(config, tmp_path / "x", {}, Display(), has_data=has_data).data
        return data.resize, data.flip

    write_wide_arrows(tmp_path / "x")
    (tmp_path / "mine.toml").write_text('preset = "laptop"\ndata.resize = "crop"')
    assert resolved("laptop") == ("stretch", False)
    assert resolved("frozen")[0] == "stretch"
    assert resolved(tmp_path / "mine.toml") == ("crop", False)
    shutil.rmtree(tmp_path / "x")
    write_scenes(tmp_path / "x", range(12))
    assert resolved("laptop") == ("crop", True)
    assert resolved("laptop", has_data=False) == ("stretch", False)


def test_small_first_photos_do_not_shrink_a_frozen_run(tmp_path):
    write_scenes(tmp_path, range(12))
    assert resolve_settings("frozen", tmp_path, {}, Display()).data.image_size == 224


def with_pages(path, pixels, second_size=(8, 8)):
    first, second = Image.fromarray(pixels[..., 0]), Image.fromarray(pixels[..., 1]).resize(second_size)
    first.save(path, save_all=True, append_images=[second])


def with_fourth_band(path, pixels, band=None):
    Image.fromarray(np.dstack([pixels, pixels[..., 0] if band is None else band])).save(path)


@pytest.mark.parametrize(
    ("write", "warning"),
    [
        (with_pages, "several pages"),
        (with_fourth_band, "read as transparency"),
        (lambda path, pixels: Image.fromarray(pixels).convert("RGBX").save(path), "more bands"),
        (partial(with_pages, second_size=(4, 4)), ""),
        (partial(with_fourth_band, band=255 * np.tri(8, dtype=np.uint8)), ""),
    ],
    ids=["pages", "infrared", "extra band", "a preview", "a cut-out"],
)
def test_what_decoding_discards_is_said(tmp_path, write, warning):
    for number, pixels in enumerate(noise(10)):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        write(tmp_path / "ab"[number % 2] / f"{number}.tif", pixels)
    assert [warning in text for text in load(tmp_path).warnings] == [True] * bool(warning)
