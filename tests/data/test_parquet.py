import json

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.samples import data_settings, load, names_of, noise, png, write_images
from recorder import Recorder

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.data import class_count
from drod.data.formats import open_source

IMAGES = noise(4)
CELLS = [{"bytes": png(image), "path": None} for image in IMAGES]


def write(path, names=None, **columns):
    features = {column: {"names": own, "_type": "ClassLabel"} for column, own in (names or {}).items()}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata=metadata), path)
    return path


@pytest.mark.parametrize(
    "paths",
    [
        ("data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet", "data/test-0.parquet"),
        ("default/train/0000.parquet", "default/train/0001.parquet", "default/validation/0000.parquet"),
    ],
)
def test_shards_are_joined_and_labels_take_their_names(tmp_path, paths):
    for path, rows in zip(paths, (slice(0, 1), slice(1, 2), slice(2, 4)), strict=True):
        write(tmp_path / path, {"label": ["emu", "cat"]}, image=CELLS[rows], label=[1, 0, 0, 1][rows])
    dataset = load(tmp_path)
    assert dataset.classes == ("emu", "cat")
    assert names_of(dataset, dataset.train) == ["cat", "emu"]
    np.testing.assert_array_equal(np.concatenate([dataset.train.images, dataset.test.images]), IMAGES)


def test_one_file_with_text_labels_and_bare_bytes(tmp_path):
    path = write(tmp_path / "pets.parquet", jpg=[cell["bytes"] for cell in CELLS], Class=["b", "a", "b", "a"])
    dataset = load(path)
    assert sorted(names_of(dataset, dataset.test)) == ["a", "b"]


PATHS = ["img/0.png", "img/1.png"]


@pytest.mark.parametrize(
    "column", [{"image": [{"bytes": None, "path": path} for path in PATHS]}, {"file_name": PATHS}]
)
def test_rows_that_only_name_a_file_follow_that_file(tmp_path, column):
    for split in ("train", "test"):
        write(tmp_path / f"{split}.parquet", **column, label=[0, 1])
    for seed in (1, 2):
        images = write_images(tmp_path, PATHS, seed)
        np.testing.assert_array_equal(load(tmp_path).train.images, images)


def test_a_column_of_splits_is_said_to_be_unused(tmp_path):
    path = write(tmp_path / "pets.parquet", image=CELLS, label=[0, 1] * 2, split=["train"] * 3 + ["test"])
    assert load(path).notes[0].startswith("The column split of pets.parquet is not used.")


def test_a_large_file_is_not_held_in_memory(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "large.parquet"
    table = pa.table({"image": [rng.bytes(10_000) for _ in range(2_000)], "label": [0] * 2_000})
    pq.write_table(table, path, write_batch_size=16)
    before, pictures = pa.total_allocated_bytes(), open_source(data_settings(path), Display()).train.pictures
    assert max(pa.total_allocated_bytes() for _ in pictures()) - before < path.stat().st_size / 2


def test_a_test_split_with_withheld_labels_gives_way_to_validation(tmp_path):
    for split, labels in {"train": [0, 1], "validation": [1, 0], "test": [-1, -1]}.items():
        write(tmp_path / f"{split}.parquet", {"labels": ["crane", "crane"]}, image=CELLS[:2], labels=labels)
    dataset = load(tmp_path)
    assert names_of(dataset, dataset.test) == ["crane (1)", "crane"]
    assert dataset.notes[0] == "The test split has no labels, and is left out."


def test_a_choice_of_label_columns_is_left_to_the_user(tmp_path):
    names = {"artist": ["x", "y"], "style": ["plain"]}
    path = write(tmp_path / "art.parquet", names, image=CELLS, artist=[0, 1, 0, 1], style=[0] * 4)
    with pytest.raises(DrodError, match="label_column to one of: artist, style"):
        load(path)
    assert load(path, label_column="style").classes == ("plain",)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"image": CELLS, "label": [0, None, 0, 1]}, "Row 2 .* has no label"),
        ({"image": CELLS, "label": [[0], [1], [0], [1]]}, "not one class for each image"),
        ({"image": CELLS, "label": [0.5, 1.0, 0.5, 1.0]}, "not one class for each image"),
        ({"image": [*CELLS[:3], None], "label": [0] * 4}, "Row 4 .* holds no image"),
        ({"image": [b"text"], "label": [0]}, "Cannot read image 1 "),
        ({"text": ["hello"], "label": [0]}, "needs one column of image files"),
    ],
)
def test_faults_are_named(tmp_path, columns, message):
    with pytest.raises(DrodError, match=message):
        load(write(tmp_path / "train.parquet", **columns))


def test_a_damaged_file_and_several_datasets(tmp_path):
    for name in ("a", "b"):
        path = write(tmp_path / name / "train.parquet", image=CELLS, label=[0] * 4)
    with pytest.raises(DrodError, match="several Parquet datasets"):
        load(tmp_path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DrodError, match=r"Cannot read .* as Parquet"):
        load(path)


@pytest.mark.parametrize(("name", "folder"), [("cifar100", "cifar100"), ("cifar10", "plain_text")])
def test_named_datasets_are_downloaded_once(tmp_path, monkeypatch, name, folder):
    downloads = {}

    def download(repository, file, repo_type, revision):
        downloads[repository, file, repo_type] = str(write(tmp_path / file, img=CELLS, label=[0, 1, 0, 1]))
        return downloads[repository, file, repo_type]

    def look_up(repository, file, repo_type, revision):
        return downloads.get((repository, file, repo_type))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", look_up)
    first, second = Recorder(), Recorder()
    assert load(name, first).fingerprint == load(name, second).fingerprint
    files = [f"{folder}/{split}-00000-of-00001.parquet" for split in ("train", "test")]
    assert list(downloads) == [(f"uoft-cs/{name}", file, "dataset") for file in files]
    assert (len(first.notes), len(second.notes)) == (2, 0)


def test_without_a_network_classes_are_counted_and_loading_asks_for_a_local_copy(monkeypatch):
    def refuse(*arguments, **options):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments, **options: None)
    assert class_count(data_settings("cifar100"), Display()) == 100
    with pytest.raises(DrodError, match="Pass a local copy with --data PATH"):
        load("cifar100")


def test_the_real_cifar100(cifar100):
    dataset = load(cifar100, image_size=32)
    assert (dataset.train.images.sum(), dataset.test.images.sum()) == (18_729_378_732, 3_755_249_331)
    assert dataset.classes[::99] == ("apple", "worm")
    assert set(np.bincount(dataset.train.labels)) == {500}
    mean = dataset.train.images.mean(axis=(0, 1, 2)) / 255
    assert mean == pytest.approx([0.5071, 0.4865, 0.4409], abs=5e-5)
