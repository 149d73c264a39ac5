import numpy as np
import pytest
from data.samples import SIZE, load, names_of, noise

from drod._utils import machine
from drod._utils.errors import DrodError

# Smooth, as photographs are, and reaching both black and white.
RAMP = np.add.outer(np.arange(SIZE) * 9, np.arange(SIZE) * 4)
IMAGES = (RAMP[None, :, :, None] + np.arange(6)[:, None, None, None] * 4 + [0, 144, 60]).astype(np.uint8)
LABELS = np.array([0, 1, 2, 0, 1, 2])


@pytest.fixture
def archive(tmp_path):
    def read(**arrays):
        np.savez_compressed(tmp_path / "data.npz", **arrays)
        return load(tmp_path / "data.npz")

    return read


def both_splits(images=IMAGES, labels=LABELS):
    return {"x_train": images, "y_train": labels, "x_test": images, "y_test": labels}


COLOUR_FORMS = {
    "NHWC": IMAGES,
    "NCHW": IMAGES.transpose(0, 3, 1, 2),
    "HWCN": IMAGES.transpose(1, 2, 3, 0),
    "fortran": np.asfortranarray(IMAGES),
    "RGBA": np.concatenate([IMAGES, np.full_like(IMAGES[..., :1], 255)], axis=-1),
    "flat pixels": IMAGES.reshape(6, -1),
    "flat planes": IMAGES.transpose(0, 3, 1, 2).reshape(6, -1),
    "int64": IMAGES.astype(np.int64),
    "int8": (IMAGES.astype(np.int16) - 128).astype(np.int8),
    "uint16": (IMAGES.astype(np.uint16) * 257).astype(">u2"),
    "0 to 255": IMAGES.astype(np.float32),
    "0 to 1": (IMAGES / 255).astype(np.float16),
    "-1 to 1": IMAGES / 127.5 - 1,
    "0 to 2.55": IMAGES / 100,
    "standardised": (IMAGES - IMAGES.mean()) / IMAGES.std(),
}


@pytest.mark.parametrize("images", COLOUR_FORMS.values(), ids=COLOUR_FORMS)
def test_colour_layouts_and_types(archive, images):
    np.testing.assert_array_equal(archive(**both_splits(images)).train.images, IMAGES)


@pytest.mark.parametrize("shape", [(6, 8, 8), (6, 8, 8, 1), (6, 1, 8, 8), (6, 64)])
def test_grey_layouts(archive, shape):
    dataset = archive(**both_splits(IMAGES[..., 0].reshape(shape)))
    np.testing.assert_array_equal(dataset.train.images, IMAGES[..., [0, 0, 0]])


def test_a_scale_other_than_bytes_is_stated(archive):
    assert archive(**both_splits(IMAGES > 99)).notes == ("In data.npz, 0 is read as black and 1 as white.",)


def test_arrays_that_go_unused_are_named(archive):
    dataset = archive(**both_splits(), x_holdout=IMAGES, class_names=np.array(["a", "b", "c"]))
    assert dataset.notes == ("These arrays of data.npz are not used: x_holdout.",)


def test_nearly_black_images_are_pointed_out(archive):
    assert "0 to 7 of 255" in archive(**both_splits(IMAGES // 32)).warnings[0]


@pytest.mark.parametrize(
    "labels",
    [LABELS[:, None], LABELS.astype(np.float32), np.eye(3)[LABELS], LABELS.astype(str), LABELS.astype(bytes)],
)
def test_label_layouts_and_types(archive, labels):
    dataset = archive(**both_splits(labels=labels))
    assert names_of(dataset, dataset.train) == list("012012")


def test_numbers_with_gaps_and_names_for_numbers(archive):
    assert archive(**both_splits(labels=np.array([10, -1, 2] * 2))).classes == ("-1", "2", "10")
    dataset = archive(**both_splits(), class_names=np.array(["emu", "cat", "dog"]))
    assert names_of(dataset, dataset.test) == ["emu", "cat", "dog"] * 2


@pytest.mark.parametrize(
    "keys", ["X_train Y_train X_test Y_test", "train_images train_labels val_images val_labels"]
)
def test_other_spellings(archive, keys):
    arrays = dict(zip(keys.split(), both_splits().values(), strict=True))
    assert archive(**arrays).fingerprint == archive(**both_splits()).fingerprint


def test_arrays_without_splits_get_a_test_split(archive):
    dataset = archive(images=noise(6), labels=LABELS)
    assert sorted(dataset.test.labels) == sorted(dataset.train.labels) == [0, 1, 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_train": LABELS.astype(object)}, "y_train in .* holds Python objects"),
        ({"y_train": LABELS[:5]}, "has 6 images for 5 labels"),
        ({"y_train": LABELS / 4}, "neither whole numbers nor text"),
        ({"y_train": np.ones((6, 3))}, "is not one-hot"),
        ({"x_train": np.full(IMAGES.shape, np.nan)}, "NaN"),
        ({"x_train": IMAGES / 255}, "x_train reaches 1 and x_test reaches 255"),
        ({"x_train": np.zeros((6, 8, 8, 8), np.uint8)}, r"shape \(6, 8, 8, 8\)"),
        ({"x_train": np.zeros((6, 50), np.uint8)}, "rows of 50 values"),
        ({"classes": np.array(["a", "b"])}, "the label 2, but 2 class names"),
    ],
)
def test_arrays_that_cannot_be_meant_are_refused(archive, changes, message):
    with pytest.raises(DrodError, match=message):
        archive(**both_splits() | changes)


def test_unknown_keys_and_damaged_files(archive, tmp_path):
    with pytest.raises(DrodError, match=r"holds arr_0, arr_1\. It needs x_train and y_train"):
        archive(arr_0=IMAGES, arr_1=LABELS)
    (tmp_path / "data.npz").write_bytes((tmp_path / "data.npz").read_bytes()[:200])
    with pytest.raises(DrodError, match=r"Cannot read .* as an \.npz"):
        load(tmp_path / "data.npz")


def test_an_array_larger_than_memory_is_refused(archive, monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 1000)
    with pytest.raises(DrodError, match=r"x_train in .* needs about"):
        archive(**both_splits(noise(6, seed=41)))
