"""Cropping, flipping and scaling must not destroy what tells the classes apart."""

import numpy as np
import pytest
from data.samples import load, noise, save, scene, write_scenes, write_thermal

import drod
from drod._utils.errors import DrodError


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
