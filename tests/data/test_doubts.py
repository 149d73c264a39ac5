"""A source with no clear reading stops, and each setting that is offered then works."""

import re
import shlex
import tarfile

import numpy as np
import pytest
from data.samples import data_settings, load, noise, save, write_images
from data.test_layouts import ANIMALS, animals, said, table

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.data import load_labelled
from drod.settings.keys import parse_assignments

KINDS = ("Fruit/Apple/Fuji", "Fruit/Apple/Gala", "Fruit/Kiwi", "Greens/Leek", "Greens/Onion/Red")


def offered(source):
    """The classes and the number of images under each offer, which is followed as a user would."""
    with pytest.raises(DrodError, match="can be read in these ways") as stop:
        load(source)
    found = {}
    for offer, count in re.findall(r"\n  (\S.*)\n +(\d+) images", str(stop.value)):
        words = shlex.split(offer)
        changes = parse_assignments(word for word in words if word.startswith("data."))
        changes = {key.removeprefix("data."): value for key, value in changes.items()}
        dataset = load(words[0] if "as the data" in offer else source, **changes)
        assert len(dataset.train.labels) + len(dataset.test.labels) == int(count)
        found[dataset.classes] = int(count)
    return found


def write_kinds(root, seed=0):
    names = [f"{kind}/{n}.png" for kind in KINDS for n in range(4)]
    write_images(root, names, seed)
    return names


def test_classes_under_their_families(tmp_path):
    write_kinds(tmp_path)
    assert offered(tmp_path) == {
        ("Fruit", "Greens"): 20,
        ("Apple", "Kiwi", "Leek", "Onion"): 20,
        ("Fuji", "Gala", "Kiwi", "Leek", "Red"): 20,
    }
    assert load_labelled(data_settings(tmp_path), Display(), ["Apple", "Kiwi", "Leek"]).classes[0] == "Apple"


def test_inner_classes_keep_namesakes_apart_and_may_be_nested_otherwise_in_a_test_split(tmp_path):
    folders = ["train/fig/rot", "train/yam/rot", "train/yam/leaf/spot", "test/yam/spot"]
    write_images(tmp_path, [f"{folder}/1.png" for folder in folders])
    assert load(tmp_path, class_level=3).classes == ("fig/rot", "spot", "yam/rot")


def test_ids_that_recur_in_every_class_do_not_become_the_classes(tmp_path):
    for seed, patient in enumerate(patients := ("P01", "P02", "P03", "P04")):
        animals(tmp_path, f"{{label}}/{patient}/{{n}}.png", count=2, seed=seed)
    assert offered(tmp_path) == {ANIMALS: 24, patients: 24}


def test_codes_under_stores_are_classes(tmp_path):
    write_images(tmp_path, [f"store {n // 6}/SKU10{n % 3}/{n}.png" for n in range(12)])
    assert load(tmp_path).classes == ("SKU100", "SKU101", "SKU102")


def test_a_table_of_icons_does_not_win_over_the_photos(tmp_path):
    animals(tmp_path / "train", "{label}/{n}.png")
    animals(tmp_path / "test", "{label}/{n}.png", seed=1)
    clean = load(tmp_path).fingerprint
    table(tmp_path / "classes.csv", "icon,family", animals(tmp_path, "icons/{n}.png", count=2, seed=2))
    assert load(tmp_path).fingerprint == clean


def test_a_reading_that_leaves_most_images_out_stops(tmp_path):
    animals(tmp_path / "images", "{label}_{n}.png")
    rows = [(name, "ab"[n % 2]) for n, (name, _) in enumerate(animals(tmp_path, "{n}.png", count=2, seed=1))]
    table(tmp_path / "labels.csv", "file,label", rows)
    found = offered(tmp_path)
    assert (found["a", "b"], found[ANIMALS]) == (6, 18)


def test_among_many_loose_photos_the_unsorted_ones_do_not_become_a_class(tmp_path):
    animals(tmp_path, "{label}/{n}.png", count=2)
    write_images(tmp_path, ["unsorted/a.png", "unsorted/b.png", *(f"{n}.png" for n in range(12))], seed=1)
    assert load_labelled(data_settings(tmp_path), Display(), ANIMALS).classes == ANIMALS


@pytest.mark.parametrize("row", ["{}  {:<6}  {}\n", "{} {} {}\n"])
def test_columns_apart_by_spaces_are_not_one_label(tmp_path, row):
    names = [name for name, _ in animals(tmp_path, "images/{n}.png")]
    cells = [(name, ["0.0", "0.333", "1.0"][n % 3], ["mono", "poly"][n // 9]) for n, name in enumerate(names)]
    (tmp_path / "labels.csv").write_text("".join(row.format(*own) for own in cells))
    assert offered(tmp_path) == {("0.0", "0.333", "1.0"): 18, ("mono", "poly"): 18}


def test_a_table_with_several_columns_is_passed_over_only_if_one_repeats_the_folders(tmp_path):
    rows = animals(tmp_path, "{label}/{n}.png")
    table(tmp_path / "labels.csv", "file,pet,sky", [(*row, "ab"[n % 2]) for n, row in enumerate(rows)])
    assert load(tmp_path).classes == ANIMALS
    other = [(name, "xy"[n % 4 // 2], "ab"[n % 2]) for n, (name, _) in enumerate(rows)]
    table(tmp_path / "labels.csv", "file,pet,sky", other)
    assert set(offered(tmp_path)) == {ANIMALS, ("x", "y"), ("a", "b")}


def test_a_table_of_several_ticks_offers_its_column_of_one_label(tmp_path):
    rows = animals(tmp_path, "leaf/{n}.png")
    ticks = [(name, label, int(n < 10), int(n > 7)) for n, (name, label) in enumerate(rows)]
    table(tmp_path / "dataset.csv", "file,main,rust,spot", ticks)
    assert offered(tmp_path) == offered(tmp_path / "leaf") == {ANIMALS: 18}


def write_with_masks(root, photo, mask, values=(0, 255)):
    for n, pixels in enumerate(noise(12, size=16)):
        save(root / photo.format(label=ANIMALS[n % 3], n=n), pixels)
        marked = np.full((16, 16), values[0], np.uint8)
        marked[2:9, : n * (n % 3 > 0)] = values[1]
        save(root / mask.format(label=ANIMALS[n % 3], n=n), marked)


@pytest.mark.parametrize(
    ("photo", "mask", "values"),
    [
        ("{label}/{n}.bmp", "{label}/{n}.png", (0, 255)),
        ("{label}/scan ({n}).png", "{label}/scan ({n})_mask_1.png", (0, 1)),
        ("{label}/{n}.png", "{label}/{n}_bw.png", (255, 0)),
        ("{label}/img_{n}.png", "{label}/gt/mask_{n}.png", (0, 128)),
        ("{label}/rgb/{n}.png", "{label}/fg/{n}.png", (0, 255)),
        ("images/{label}/{n}.png", "outlines/{label}/{n}.png", (0, 255)),
    ],
)
def test_masks_are_not_learnt(tmp_path, photo, mask, values):
    write_with_masks(tmp_path, photo, mask, values)
    dataset = load(tmp_path)
    assert (dataset.classes, len(dataset.train.labels) + len(dataset.test.labels)) == (ANIMALS, 12)
    assert "masks are left out" in said(dataset)


def test_drawings_that_are_numbered_like_another_classs_photos_are_no_masks(tmp_path):
    write_with_masks(tmp_path, "leaf/{n}.png", "drawing/{n}.png")
    assert load(tmp_path).classes == ("drawing", "leaf")


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("train/labels/{}.txt", b"0 0.5 0.5 0.8 1\n", "YOLO boxes"),
        ("train/images/{}.xml", b"<annotation><object><bndbox>", "Pascal VOC boxes"),
        ("sick/{}.dcm", b"", "DICOM"),
        ("sick/IM{}", bytes(128) + b"DICM", "DICOM"),
        ("sick/{}.nii.gz", b"", "NIfTI"),
        ("run/{}.mp4", b"", "videos"),
    ],
    ids=lambda value: value[:9],
)
def test_a_foreign_format_is_named_and_no_setting_is_offered(tmp_path, name, content, kind):
    if "boxes" in kind:
        write_images(tmp_path, [f"train/images/{n}.png" for n in range(4)])
    for n in range(4):
        (path := tmp_path / name.format(n)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    with pytest.raises(DrodError, match=kind) as refusal:
        load(tmp_path)
    assert "data.layout" not in str(refusal.value)


def test_previews_do_not_stand_in_for_scans(tmp_path):
    animals(tmp_path, "{label}/preview{n}.png", count=2)
    for n in range(7):
        (tmp_path / f"cat/{n}.dcm").touch()
    with pytest.raises(DrodError, match=r"leaves out 7 files.*DICOM"):
        load(tmp_path)


def test_a_splits_folder_with_a_table_of_boxes_reads_alone(tmp_path):
    rows = animals(tmp_path / "val/images", "val_{n}.png")
    lines = (f"{name}\t{label}\t{n % 2}\t{n % 4}\t{7 - n % 5}\t7\n" for n, (name, label) in enumerate(rows))
    (tmp_path / "val/val_annotations.txt").write_text("".join(lines))
    assert load(tmp_path / "val").classes == ANIMALS


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "tar.xz"])
def test_a_tarball_reads_as_its_folder_but_follows_no_link(tmp_path, suffix):
    animals(tmp_path / "pets", "{label}/{n}.png")

    def packed():
        with tarfile.open(tmp_path / f"pets.{suffix}", f"w:{suffix[4:]}") as archive:
            archive.add(tmp_path / "pets", "pets")
        return tmp_path / f"pets.{suffix}"

    assert load(packed()).fingerprint == load(tmp_path / "pets").fingerprint
    (tmp_path / "pets/out").symlink_to(tmp_path)
    with pytest.raises(DrodError, match="pets/out is a link"):
        load(packed())
