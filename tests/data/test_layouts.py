"""The wrong things must not become classes."""

import shutil
import zipfile

import numpy as np
import pytest
from data.samples import data_settings, load, names_of, write_images

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.data import load_dataset, load_labelled
from drod.data.formats import archive

ANIMALS = ("cat", "dog", "fox")


def animals(root, pattern, count=6, seed=0):
    """Write `count` images of each animal, and return their names and labels."""
    rows = [
        (pattern.format(label=label, n=100 * seed + count * kind + n), label)
        for kind, label in enumerate(ANIMALS)
        for n in range(count)
    ]
    write_images(root, [name for name, _ in rows], seed)
    return rows


def table(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [header.split(","), *rows]))


def said(dataset):
    return " ".join([*dataset.notes, *dataset.warnings])


@pytest.fixture
def clean(tmp_path):
    animals(tmp_path / "clean", "{label}/{n}.png")
    return load(tmp_path / "clean").fingerprint


@pytest.fixture
def split(tmp_path):
    animals(tmp_path / "split/train", "{label}/{n}.png")
    animals(tmp_path / "split/test", "{label}/{n}.png", seed=1)
    return load(tmp_path / "split").fingerprint


@pytest.mark.parametrize(
    "pattern",
    [
        "{site}/{{label}}/{{n}}.png",
        "download/{site}/{{label}}/{{n}}.png",
        "{site}/images/{{label}}/{{n}}.png",
        "{split}/{site}/{{label}}/{{n}}.png",
        "{site}/{split}/{{label}}/{{n}}.png",
        "{site}/{{label}}/{split}/{{n}}.png",
    ],
)
def test_folders_above_recurring_classes_are_sites(tmp_path, pattern):
    for seed, (site, split) in enumerate(
        (site, split) for site in ("art", "photo") for split in ("train", "test")
    ):
        animals(tmp_path, pattern.format(site=site, split=split), seed=seed)
    dataset = load(tmp_path)
    assert (dataset.classes, dataset.clients, dataset.warnings) == (ANIMALS, ("art", "photo"), ())
    assert ("no test split" in said(dataset)) == ("split" not in pattern)


def test_sites_need_not_have_the_same_classes_and_can_be_made_the_classes(tmp_path):
    folders = ["barn/cat", "barn/dog", "gate/dog", "gate/fox", "pond/Cat"]
    write_images(tmp_path, [f"{folder}/{n}.png" for folder in folders for n in range(4)])
    assert load(tmp_path).classes == ANIMALS
    assert load(tmp_path, layout="folders").classes == ("barn", "gate", "pond")


@pytest.mark.parametrize(
    "inner", [("2023", "2024"), ("cam_a", "cam_b"), ("day", "night"), ("batch 1", "batch 2")]
)
def test_subdivisions_of_classes_are_not_classes(tmp_path, inner):
    for seed, name in enumerate(inner):
        animals(tmp_path, f"{{label}}/{name}/{{n}}.png", seed=seed)
    assert load(tmp_path).classes == ANIMALS
    assert load(tmp_path, layout="sites").classes == tuple(sorted(inner))


@pytest.mark.parametrize("name", ["no_label", "Unlabeled", "to sort", "test", "test_images", "cat/masks"])
def test_folders_without_labels_are_left_out_by_name(tmp_path, clean, name):
    animals(tmp_path / "x", "{label}/{n}.png")
    animals(tmp_path / "x" / name, "{n}.png", seed=1)
    dataset = load(tmp_path / "x")
    assert dataset.fingerprint == clean
    assert name in said(dataset)


@pytest.mark.parametrize(
    "classes",
    [
        ("invalid", "valid"),
        ("mask", "no_mask"),
        ("cooked", "raw"),
        ("photo", "sketch"),
        ("bus", "train"),
        ("classical", "not_classical"),
        ("tagged", "untagged"),
        ("100_km_h", "120_km_h"),
    ],
)
def test_ordinary_classes_with_such_names_get_no_alarm(tmp_path, classes):
    write_images(tmp_path, [f"{name}/{n}.png" for name in classes for n in range(5)])
    dataset = load(tmp_path)
    assert (dataset.classes, dataset.warnings) == (classes, ())


@pytest.mark.parametrize("pattern", ["x/{label}/{n}.png", "x/images/{label}/{n}.png"])
def test_a_second_copy_of_the_dataset_or_a_figure_is_no_class(tmp_path, clean, pattern):
    animals(tmp_path, pattern)
    if "images" in pattern:
        write_images(tmp_path, ["x/docs/figure.png"])
    else:
        animals(tmp_path / "x", pattern)
    assert load(tmp_path / "x").fingerprint == clean


def test_a_test_folder_among_the_classes_is_the_test_split(tmp_path, split):
    animals(tmp_path / "x", "{label}/{n}.png")
    animals(tmp_path / "x/test", "{label}/{n}.png", seed=1)
    assert load(tmp_path / "x").fingerprint == split


@pytest.mark.parametrize(
    "names", [("train_images", "test_images"), ("pets_train", "pets_test"), ("images", "masks")]
)
def test_folders_of_splits_without_labels_are_refused(tmp_path, names):
    for seed, name in enumerate(names):
        animals(tmp_path / name, "IMG_{n}.png", seed=seed)
    with pytest.raises(DrodError, match="no table of labels"):
        load(tmp_path)


def test_batches_as_classes_get_a_warning(tmp_path):
    for seed, name in enumerate(["100CANON", "101CANON"]):
        animals(tmp_path / name, "{n}.png", seed=seed)
    assert "not named like any: 100CANON, 101CANON" in load(tmp_path).warnings[0]


@pytest.mark.parametrize(
    "pattern", ["train/{label}.{n}.png", "{label}_{n}.png", "images/{n}-{label} (1).png", "{label}{n}.png"]
)
def test_labels_in_file_names_are_read_and_said_to_be(tmp_path, clean, pattern):
    animals(tmp_path / "x", pattern)
    animals(tmp_path / "x/test1", "{n}.png", seed=1)
    dataset = load(tmp_path / "x")
    assert dataset.fingerprint == clean
    assert "from the files' names" in dataset.warnings[0]


def test_labels_in_file_names_that_cut_across_folders_are_pointed_out(tmp_path):
    for seed, name in enumerate(["barn", "gate"]):
        animals(tmp_path / name, "{label}_{n}.png", seed=seed)
    assert "cat, dog, fox. To use those, set data.layout=names" in load(tmp_path).warnings[0]
    assert load(tmp_path, layout="names").classes == ANIMALS


def test_kaggles_layout_where_both_splits_count_from_zero(tmp_path, clean):
    rows = animals(tmp_path / "x/train_images", "{n}.png")
    write_images(tmp_path / "x/test_images", [name for name, _ in rows], seed=1)
    ids = [(name.removesuffix(".png"), label) for name, label in rows]
    table(tmp_path / "x/train.csv", "id_code,diagnosis", ids)
    table(tmp_path / "x/test.csv", "id_code", [row[:1] for row in ids])
    table(tmp_path / "x/sample_submission.csv", "id_code,diagnosis", [(name, "cat") for name, _ in ids])
    assert load(tmp_path / "x").fingerprint == load(tmp_path / "x/train.csv").fingerprint == clean


@pytest.mark.parametrize("name", ["{}/metadata.csv", "{}.csv", "annotations/{}_labels.csv"])
def test_a_table_for_each_split(tmp_path, split, name):
    for seed, role in enumerate(["train", "test"]):
        table(
            tmp_path / "x" / name.format(role),
            "file_name,label",
            animals(tmp_path / "x" / role, "{n}.png", seed=seed),
        )
    assert load(tmp_path / "x").fingerprint == split


def test_a_table_labels_the_test_images_of_class_folders(tmp_path, split):
    animals(tmp_path / "x/Train", "{label}/{n}.png")
    table(tmp_path / "x/Test.csv", "Path,ClassId", animals(tmp_path / "x", "Test/{n}.png", seed=1))
    assert load(tmp_path / "x").fingerprint == split


def test_a_table_in_each_sites_folder(tmp_path):
    for seed, site in enumerate(["barn", "gate"]):
        table(tmp_path / site / "labels.csv", "file,label", animals(tmp_path / site, "{n}.png", seed=seed))
    dataset = load(tmp_path)
    assert (dataset.classes, dataset.clients) == (ANIMALS, ("barn", "gate"))


def test_a_table_wins_over_folder_names(tmp_path, clean):
    rows = animals(tmp_path / "x", "{n}.png")
    moved = [(f"{('barn', 'gate')[n % 2]}/{name}", label) for n, (name, label) in enumerate(rows)]
    for (old, _), (new, _) in zip(rows, moved, strict=True):
        (tmp_path / "x" / new).parent.mkdir(exist_ok=True)
        (tmp_path / "x" / old).rename(tmp_path / "x" / new)
    table(tmp_path / "x/info.csv", "image,species", moved)
    assert load(tmp_path / "x").fingerprint == clean
    assert load(tmp_path / "x", layout="folders").classes == ("barn", "gate")


@pytest.mark.parametrize(
    ("header", "cell", "count", "warning"),
    [
        ("file,label", lambda n, label: ANIMALS.index(label), 18, ""),
        ("file,label", lambda n, label: label, 4, ""),
        ("file,photographer", lambda n, label: "ab"[n % 2], 18, ""),
        ("file,weather", lambda n, label: "ab"[n % 2], 18, "data.layout=table"),
        ("file,label", lambda n, label: "ab"[n % 2], 4, "data.layout=table"),
    ],
)
def test_a_table_that_adds_nothing_or_may_be_no_labels_leaves_folders_alone(
    tmp_path, clean, header, cell, count, warning
):
    rows = animals(tmp_path / "x", "{label}/{n}.png")[:count]
    table(tmp_path / "x/info.csv", header, [(name, cell(n, label)) for n, (name, label) in enumerate(rows)])
    dataset = load(tmp_path / "x")
    assert dataset.fingerprint == clean
    assert [warning in text for text in dataset.warnings] == [True] * bool(warning)


def test_subfolders_that_may_be_classes_get_a_warning_unless_a_model_settles_it(tmp_path):
    for seed, name in enumerate(["female", "male"]):
        animals(tmp_path, f"{{label}}/{name}/{{n}}.png", seed=seed)
    assert "data.layout=folders" in load(tmp_path).warnings[0]
    assert not load(tmp_path, layout="sites").warnings
    for read in (load_dataset, load_labelled):
        assert read(data_settings(tmp_path), Display(), ["cat"]).classes == ANIMALS


def test_sites_with_a_single_class_do_not_become_classes_in_silence(tmp_path):
    write_images(tmp_path, [f"{site}/emu/{n}.png" for site in ("barn", "gate") for n in range(5)])
    with pytest.raises(DrodError, match=r"--set data\.layout=sites\n.*: emu"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "header", "cell"),
    [
        ("test.csv", "file,label", lambda n: "cat"),
        ("sample.csv", "file,label", lambda n: "cat"),
        ("test.csv", "file,weather", lambda n: "ab"[n % 2]),
    ],
)
def test_a_competitions_unlabelled_test_images_are_not_used(tmp_path, clean, name, header, cell):
    table(tmp_path / "x/train.csv", "file,label", animals(tmp_path / "x", "train/{n}.png"))
    rows = animals(tmp_path / "x", "test/{n}.png", seed=1)
    table(tmp_path / "x" / name, header, [(file, cell(n)) for n, (file, _) in enumerate(rows)])
    assert load(tmp_path / "x").fingerprint == clean


def test_a_test_table_may_have_another_header(tmp_path, split):
    table(tmp_path / "x/train.csv", "file,label", animals(tmp_path / "x", "train/{n}.png"))
    table(tmp_path / "x/test.csv", "file,animal", animals(tmp_path / "x", "test/{n}.png", seed=1))
    assert load(tmp_path / "x").fingerprint == split


def test_a_table_that_lists_deleted_images_leaves_class_folders_alone(tmp_path, clean):
    rows = animals(tmp_path / "x", "{label}/{n}.png")
    table(tmp_path / "x/labels.csv", "file,label", [*rows, *((f"cat/gone{n}.png", "cat") for n in range(9))])
    assert load(tmp_path / "x").fingerprint == clean


def test_a_models_output_does_not_relabel_class_folders_in_silence(tmp_path, clean):
    rows = animals(tmp_path / "x", "{label}/{n}.png")
    table(tmp_path / "x/out.csv", "path,label", [(rows[0][0], "dog"), *rows[1:]])
    assert "out.csv and the folders disagree" in load(tmp_path / "x").warnings[0]
    (tmp_path / "x/out.csv").rename(tmp_path / "x/predictions.csv")
    assert load(tmp_path / "x").fingerprint == clean


def test_names_that_an_upload_has_changed_are_found(tmp_path, clean):
    rows = animals(tmp_path / "x", "my pet ({n}).png")
    uploads = [(f"/data/upload/1/0a1b2c3d-my_pet_{n}.png", label) for n, (_, label) in enumerate(rows)]
    table(tmp_path / "x/export.csv", "image,choice", uploads)
    assert load(tmp_path / "x").fingerprint == clean


def test_two_tables_that_disagree_are_refused(tmp_path):
    rows = animals(tmp_path, "{n}.png")
    table(tmp_path / "labels.csv", "file,label", rows)
    table(tmp_path / "labels_old.csv", "file,label", [(rows[0][0], "dog"), *rows[1:]])
    with pytest.raises(DrodError, match="label the same images differently"):
        load(tmp_path)


def test_a_runs_folder_is_no_class(tmp_path, clean):
    animals(tmp_path / "x", "{label}/{n}.png")
    write_images(tmp_path / "x/runs/first", ["figure.png"])
    for name in ("config.toml", "results.json"):
        (tmp_path / "x/runs/first" / name).write_text("{}")
    dataset = load(tmp_path / "x")
    assert dataset.fingerprint == clean
    assert "runs" not in said(dataset).replace(str(tmp_path), "")


def test_clients_that_differ_in_case_are_one(tmp_path):
    rows = animals(tmp_path, "{n}.png")
    table(
        tmp_path / "list.csv",
        "file,label,client",
        [(*row, ["gate", "gate", "Gate"][n % 3]) for n, row in enumerate(rows)],
    )
    assert load(tmp_path).clients == ("gate",)


class LegacyName(zipfile.ZipInfo):
    """Written as macOS does: UTF-8 without the flag that says so."""

    def _encodeFilenameFlags(self):
        return self.filename.encode(), self.flag_bits


@pytest.mark.parametrize(
    ("separator", "info"), [("/", zipfile.ZipInfo), ("\\", zipfile.ZipInfo), ("/", LegacyName)]
)
def test_a_zip_reads_as_its_folder(tmp_path, separator, info):
    animals(tmp_path / "pets", "{label}/{n}.png")
    (tmp_path / "pets/cat").rename(tmp_path / "pets/kätzchen")
    with zipfile.ZipFile(tmp_path / "pets.zip", "w") as file:
        for path in (tmp_path / "pets").rglob("*.png"):
            parts = path.relative_to(tmp_path).parts
            file.writestr(info(separator.join(parts)), path.read_bytes())
            file.writestr(separator.join(["__MACOSX", *parts[:-1], f"._{path.name}"]), b"junk")
    dataset = load(tmp_path / "pets.zip")
    assert dataset.fingerprint == load(tmp_path / "pets").fingerprint
    assert "kätzchen" in names_of(dataset, dataset.train)
    assert "archives" not in said(dataset)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("../a.png", b"", "lies outside it"),
        ("a.png", bytes(10**6), "grow over 100 times"),
        ("a.zip", b"", "another archive"),
    ],
    ids=["outside", "too large", "nested"],
)
def test_a_zip_past_the_limits_is_refused(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(archive, "ANY_RATIO_BYTES", 10**5)
    monkeypatch.setenv("DROD_CACHE", str(tmp_path / "cache"))
    with zipfile.ZipFile(tmp_path / "x.zip", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr(name, content)
    with pytest.raises(DrodError, match=message):
        load(tmp_path / "x.zip")
    assert not [path for path in tmp_path.rglob("*") if path.suffix in (".png", ".partial")]


def test_a_zip_of_arrays(tmp_path):
    (tmp_path / "x").mkdir()
    np.savez(tmp_path / "x/data.npz", x=write_images(tmp_path, list("abcdef")), y=np.arange(6) % 2)
    packed = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "x")
    assert load(packed).fingerprint == load(tmp_path / "x/data.npz").fingerprint
