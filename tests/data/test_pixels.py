import struct
import zlib

import numpy as np
import pytest
from data.samples import SIZE, noise, png, write_images
from PIL import Image

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.data import find_images
from drod.data.checks.source import fault_warnings
from drod.data.dataset import Fault
from drod.data.decode import decode_all

COLOUR = noise(1)[0]
GREY = COLOUR[..., 0]
GREY_AS_RGB = np.stack([GREY] * 3, axis=-1)
ORIENTATION = 0x0112


def read_images(paths, size=SIZE, resize="crop"):
    batches = list(decode_all(paths, len(paths), size, resize, Display()))
    codes = np.concatenate([batch.records["fault"] for batch in batches])
    fault_warnings([(path, Fault(code)) for path, code in zip(paths, codes, strict=True)], len(paths), 0)
    return np.concatenate([batch.images for batch in batches])


def read(path, image=None, size=SIZE, resize="crop", **options):
    if image:
        image.save(path, **options)
    return read_images([path], size, resize)[0]


def with_palette():
    image = Image.frombytes("P", (SIZE, SIZE), bytes(range(SIZE * SIZE)))
    image.putpalette(COLOUR.tobytes())
    return image


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("colour.bmp", Image.fromarray(COLOUR), COLOUR),
        ("colour.ppm", Image.fromarray(COLOUR), COLOUR),
        ("opaque.png", Image.fromarray(COLOUR).convert("RGBA"), COLOUR),
        ("palette.gif", with_palette(), COLOUR),
        ("cmyk.tif", Image.fromarray(COLOUR).convert("CMYK"), COLOUR),
        ("grey.png", Image.fromarray(GREY), GREY_AS_RGB),
        ("grey-alpha.png", Image.fromarray(GREY).convert("LA"), GREY_AS_RGB),
        ("16-bit.png", Image.fromarray(GREY.astype(np.uint16) * 257), GREY_AS_RGB),
        ("big-endian.tif", Image.fromarray((GREY.astype(np.uint16) * 256).astype(">u2")), GREY_AS_RGB),
        ("float.tif", Image.fromarray(GREY.astype(np.float32) / 255), GREY_AS_RGB),
        ("1-bit.png", Image.fromarray(GREY > 127), (GREY_AS_RGB > 127) * 255),
    ],
)
def test_every_mode_gives_the_same_rgb(tmp_path, name, image, expected):
    np.testing.assert_array_equal(read(tmp_path / name, image), expected)


def test_transparent_pixels_are_white(tmp_path):
    pixels = np.zeros((SIZE, SIZE, 4), np.uint8)
    pixels[0, :3, 3] = [0, 51, 255]
    assert read(tmp_path / "a.png", Image.fromarray(pixels))[0, :3, 0].tolist() == [255, 204, 0]


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_turns_a_picture_upright(tmp_path, name, orientation, turns):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    stored = Image.fromarray(np.rot90(COLOUR, turns))
    np.testing.assert_array_equal(read(tmp_path / name, stored, exif=exif, lossless=True), COLOUR)


def test_malformed_exif_does_not_make_a_picture_unreadable(tmp_path):
    read_back = read(tmp_path / "a.png", Image.fromarray(COLOUR), exif=b"Exif\0\0nonsense here")
    np.testing.assert_array_equal(read_back, COLOUR)


def test_halving_averages_blocks_of_four(tmp_path):
    means = COLOUR.reshape(4, 2, 4, 2, 3).mean(axis=(1, 3))
    np.testing.assert_array_equal(read(tmp_path / "a.png", Image.fromarray(COLOUR), 4), np.floor(means + 0.5))


@pytest.mark.parametrize(
    ("resize", "rows"),
    [
        ("crop", [[30, 40, 50, 60]] * 4),
        ("stretch", [[15, 35, 55, 75]] * 4),
        ("pad", [[0] * 4, [15, 35, 55, 75], [15, 35, 55, 75], [0] * 4]),
    ],
)
def test_a_wide_picture_becomes_square(tmp_path, resize, rows):
    wide = Image.fromarray(np.tile(np.arange(10, 90, 10, dtype=np.uint8), (4, 1)))
    assert read(tmp_path / "a.png", wide, 4, resize)[..., 0].tolist() == rows


def test_all_unreadable_files_are_named(tmp_path):
    write_images(tmp_path, ["good.png"])
    (tmp_path / "cut.png").write_bytes(png(COLOUR)[:90])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "program.png").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n")
    with pytest.raises(
        DrodError, match=r"cut.png .*empty.jpg .*program.png \(damaged, or in a format"
    ) as caught:
        read_images(find_images([tmp_path]))
    assert "good.png" not in str(caught.value)


@pytest.mark.parametrize("side", [12_000, 100_000])
def test_a_huge_picture_is_refused_from_its_header(tmp_path, side):
    content = png(COLOUR)
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    (tmp_path / "a.png").write_bytes(
        content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    )
    with pytest.raises(DrodError, match="over the limit of 128 million pixels"):
        read(tmp_path / "a.png")


def test_many_files_come_back_in_order(tmp_path):
    images = write_images(tmp_path, [f"{number:03}.png" for number in range(130)])
    np.testing.assert_array_equal(read_images(find_images([tmp_path])), images)


def test_files_are_taken_as_given_and_folders_are_searched(tmp_path):
    write_images(tmp_path, [".hidden.png", "a/deep/b.JPG", "a/._b.JPG", "a/no suffix"])
    found = find_images([tmp_path / ".hidden.png", tmp_path / "a"])
    assert [path.name for path in found] == [".hidden.png", "no suffix", "b.JPG"]
    with pytest.raises(DrodError, match="absent does not exist"):
        find_images([tmp_path / "absent"])
