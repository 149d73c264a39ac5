import numpy as np
import pytest
from data.samples import data_settings, load, names_of, write_images
from PIL import Image

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.data import load_dataset, load_labelled

CLEAN = ["train/cat/a.png", "train/dog/b.png", "test/cat/c.png", "test/dog/d.png"]


@pytest.fixture
def clean(tmp_path):
    write_images(tmp_path / "clean", CLEAN)
    return load(tmp_path / "clean")


def test_split_folders(tmp_path):
    images = write_images(tmp_path, CLEAN)
    dataset = load(tmp_path)
    np.testing.assert_array_equal(dataset.train.images, images[:2])
    np.testing.assert_array_equal(dataset.test.images, images[2:])
    assert names_of(dataset, dataset.train) == names_of(dataset, dataset.test) == ["cat", "dog"]
    assert dataset.notes == ()


@pytest.mark.parametrize(
    ("train", "test", "extra", "note"),
    [
        ("Train/{}", "TEST/{}", [], ""),
        ("train/{}", "val/{}", [], "validation images serve as the test split"),
        ("train/{}", "valid/{}", ["test/1.png"], "left out: test/1.png"),
        ("train/{}", "val/{}", ["test/unknown/1.png"], "left out: test/unknown/1.png"),
        ("train/{}", "test/{}", ["val/cat/1.png"], "The 1 validation images go unused"),
        ("train/{}", "test/{}", ["samples/1.png", "cover.png"], "left out: cover.png, samples/1.png"),
        ("pets/v1/train/{}", "pets/v1/test/{}", [], "The images are read from"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}", [], ""),
        ("Train/Images/{}", "Test/test/{}", [], ""),
        ("train/{}", "test/{}", ["train/Thumbnails/x.png"], "Thumbnails are left out: train/Thumbnails"),
        ("train/{}/full", "test/{}", ["train/cat/thumbnails/x.png"], "Thumbnails are left out: train/cat"),
        ("thumbnails/train/{}", "thumbnails/test/{}", [], "The images are read from"),
        ("train/{}/2024/may", "test/{}", [], ""),
        ("{}/train", "{}/test", [], ""),
    ],
)
def test_other_layouts_hold_the_same_dataset(tmp_path, clean, train, test, extra, note):
    names = [f"{split.format(label)}/x.png" for split in (train, test) for label in ("cat", "dog")]
    write_images(tmp_path / "other", names)
    write_images(tmp_path / "other", extra, seed=1)
    dataset = load(tmp_path / "other")
    assert dataset.fingerprint == clean.fingerprint
    assert note in " ".join(dataset.notes)


def test_a_messy_copy_is_the_same_dataset(tmp_path, clean):
    root = tmp_path / "messy"
    images = write_images(root, ["train/cat/z.JPG", "train/dog /IMG_1", "test/Cat/c.png", "test/dog/d.png"])
    Image.fromarray(images[3]).convert("RGBA").save(root / "test/dog/d.png")
    junk = ["._z.JPG", ".thumbnails/z.png", "@eaDir/z.png", "Thumbs.db", "thumbs/z.png", "z_thumb.jpg"]
    write_images(root / "train/cat", junk, seed=1)
    write_images(root, ["__MACOSX/train/cat/z.png", "train/.ipynb_checkpoints/a.png"], seed=2)
    (root / "train/cat/notes.md").write_text("taken in May")
    (root / "train/cat/loop").symlink_to(root)
    dataset = load(root)
    assert dataset.fingerprint == clean.fingerprint
    assert dataset.notes == (
        "Thumbnails are left out: train/cat/z_thumb.jpg, train/cat/thumbs/z.png.",
        "Files that are not images are left out: train/cat/notes.md.",
    )


def test_class_names_in_any_script_and_either_form_of_accent(tmp_path):
    write_images(tmp_path, ["train/cafe\u0301/a.png", "train/猫/a.png", "test/caf\u00e9/a.png"])
    assert load(tmp_path).classes == ("caf\u00e9", "猫")


def test_class_folders_alone_get_a_test_split_even_with_classes_called_train_and_thumbs(tmp_path):
    sizes = {"bus": 30, "thumbs": 2, "train": 5}
    write_images(tmp_path, [f"{name}/{number}.png" for name, size in sizes.items() for number in range(size)])
    dataset = load(tmp_path)
    assert set(names_of(dataset, dataset.train)) == set(names_of(dataset, dataset.test)) == set(sizes)
    assert len({*dataset.train.keys, *dataset.test.keys}) == 37
    assert f"{len(dataset.test.labels)} of its 37 images are held out" in dataset.notes[0]


def test_classes_named_like_splits_may_have_subfolders(tmp_path):
    classes = ("bullet train", "cat", "dog", "test tube")
    write_images(tmp_path, [f"{name}/{year}/a.png" for name in classes for year in (2023, 2024)])
    assert load(tmp_path).classes == classes


@pytest.mark.parametrize("inner", ["", "images/"])
def test_a_manifest_labels_folders_that_are_no_classes(tmp_path, clean, inner):
    names = [f"train/{inner}a.png", f"train/{inner}b.png", f"test/{inner}c.png", f"test/{inner}d.png"]
    write_images(tmp_path / "flat", names)
    rows = [
        f"{name},{label},{name.split('/')[0]}\n"
        for name, label in zip(names, ["cat", "dog"] * 2, strict=True)
    ]
    (tmp_path / "flat/labels.csv").write_text("path,label,split\n" + "".join(rows))
    assert load(tmp_path / "flat").fingerprint == clean.fingerprint


def test_the_held_out_images_do_not_depend_on_the_image_size(tmp_path):
    write_images(tmp_path, [f"cat/{number}.png" for number in range(20)])
    assert load(tmp_path).test.keys.tolist() == load(tmp_path, image_size=4).test.keys.tolist()


def test_tiny_imagenet(tmp_path):
    names = ["train/n01/images/n01_0.JPEG", "train/n02/images/n02_0.JPEG", "test/images/test_0.JPEG"]
    images = write_images(tmp_path, [*names, "val/images/val_0.JPEG", "val/images/val_1.JPEG"])
    (tmp_path / "val/val_annotations.txt").write_text(
        "val_1.JPEG\tn01\t0\t0\t7\t7\nval_0.JPEG\tn02\t0\t0\t7\t7\n"
    )
    dataset = load(tmp_path)
    assert names_of(dataset, dataset.test) == ["n02", "n01"]
    np.testing.assert_array_equal(dataset.test.images, images[3:])


def test_an_empty_class_is_named(tmp_path):
    write_images(tmp_path, CLEAN)
    (tmp_path / "train/emu").mkdir()
    dataset = load(tmp_path)
    assert dataset.classes == ("cat", "dog")
    assert dataset.notes == ("These classes have no images, and are left out: emu.",)


def test_a_lone_class_is_pointed_out_unless_a_run_knows_others(tmp_path):
    write_images(tmp_path, ["train/whale/may/a.png", "train/whale/june/b.png", "test/whale/c.png"])
    assert "has only one class, whale," in load(tmp_path).warnings[0]
    assert load_dataset(data_settings(tmp_path), Display(), ("cat",)).warnings == ()


def test_a_class_needs_training_images_unless_a_run_knows_it(tmp_path):
    write_images(tmp_path, [*CLEAN, "test/emu/a.png"])
    with pytest.raises(DrodError, match="test images but no training images: emu"):
        load(tmp_path)
    assert load_dataset(data_settings(tmp_path), Display(), ("emu",)).classes == ("cat", "dog", "emu")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no images in class folders"),
        (["a.png", "b.png"], "no images in class folders"),
        (["train/a.png", "test/b.png"], "no images in class folders"),
        (["train/images/a.png", "train/images/b.png"], "no images in class folders"),
        (["cat/a.png", "dog/b.png"], "too few images to hold out"),
        (CLEAN[2:], "has only test images"),
        ([*CLEAN, "training/cat/e.png"], "two train folders"),
        (["d/" * 34 + "a.png"], "over 32 deep"),
    ],
)
def test_folders_that_hold_no_dataset(tmp_path, names, message):
    write_images(tmp_path, names)
    with pytest.raises(DrodError, match=message):
        load(tmp_path)


def test_a_mistyped_path_gets_the_nearest_name(tmp_path):
    (tmp_path / "photos").mkdir()
    with pytest.raises(DrodError, match=r"photo is not a file or a folder. Did you mean photos\?"):
        load(tmp_path / "photo")


@pytest.mark.parametrize(
    ("names", "first", "note"),
    [
        (CLEAN, 2, "the 2 test images"),
        (CLEAN[2:], 0, "the 2 test images"),
        (["cat/a.png", "dog/b.png"], 0, "all 2 images"),
    ],
)
def test_scoring_takes_the_test_split_or_else_everything(tmp_path, names, first, note):
    written = write_images(tmp_path, names)
    images, labels, classes, said, *_ = load_labelled(data_settings(tmp_path), Display())
    np.testing.assert_array_equal(images, written[first:])
    assert (labels.tolist(), classes) == ([0, 1], ("cat", "dog"))
    assert note in said
