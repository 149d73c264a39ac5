"""Suspect labels, the page that shows them, and the other faults of a dataset that a run names."""

import csv

import numpy as np
import pytest
import toy_encoders as toy
from made_up import Page
from PIL import Image

from drod.answers.suspects import rank_suspects
from drod.frozen.checkpoint import read_checkpoint

pytestmark = pytest.mark.usefixtures("no_report")

NAMES = ["=ant", "<b>bee", "cat", "dog"]


def write_folders(root, images, labels):
    files = [root / label / f"{index}.png" for index, label in enumerate(labels)]
    for image, file in zip(images, files, strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)
    return files


def read_suspects(folder):
    with (folder / "suspects.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_suspects_are_ranked_by_how_far_another_class_beats_the_label():
    found = rank_suspects(np.array([[3.0, 1, 0], [3, 1, 2], [0, 5, 1], [2, 2, 0]]), np.array([0, 2, 0, 1]))
    assert [part.tolist() for part in found] == [[2, 1], [1, 0], [5, 1]]


def test_a_run_names_the_wrong_labels_and_shows_its_mistakes(encoders, tmp_path):
    images, labels = toy.photos(NAMES, 30, noise=50)
    labels[[0, 1, 40]] = "dog"
    train = write_folders(tmp_path / "photos" / "train", images, labels)
    images, labels = toy.photos(NAMES, 5, seed=1, noise=50)
    labels[-1] = "cat"
    test = write_folders(tmp_path / "photos" / "test", images, labels)
    toy.run(encoders, tmp_path / "photos", run := tmp_path / "run")

    assert {(row["path"], row["label"], row["likelier_class"]) for row in read_suspects(run)[:3]} == {
        (str(train[0]), "dog", "'=ant"),
        (str(train[1]), "dog", "'=ant"),
        (str(train[40]), "dog", "<b>bee"),
    }
    page = Page(run / "suspects.html")
    assert {str(train[40]), "<b>bee", str(test[-1])} <= set(page.texts)
    assert str(test[0]) not in page.texts
    assert all(link.startswith(("data:image/jpeg", "#")) for link in page.links)
    assert train[40].name not in (run / "results.json").read_text()


def test_classes_of_a_few_photos_are_named(encoders, tmp_path):
    parts = [toy.photos([name], count) for name, count in (("ant", 100), ("dog", 4), ("fox", 3))]
    write_folders(tmp_path / "photos", *map(np.concatenate, zip(*parts, strict=True)))
    results = toy.run(encoders, tmp_path / "photos", tmp_path / "run")
    [warning] = [one for one in results.warnings if "under 5 images" in one]
    assert ("dog (" in warning, "fox (" in warning, "ant" in warning) == (True, True, False)
    low, high = results.tiers[0].accuracy_interval
    assert low < results.tiers[0].accuracy_per_image <= high


@pytest.mark.parametrize("kind", ["groups", "near-copies"])
def test_no_photo_calibrates_a_head_that_learnt_its_twin(encoders, tmp_path, kind):
    rng = np.random.default_rng(0)
    scenes = rng.integers(30, 220, (80, 16, 16, 3)).repeat(2, axis=1).repeat(2, axis=2)
    twins = scenes[:40] + 2 if kind == "near-copies" else rng.integers(30, 220, scenes[:40].shape)
    files = write_folders(tmp_path, np.uint8([*scenes, *twins]), ["ant", "bee"] * 60)
    with (tmp_path / "labels.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split", "group"])
        for index, path in enumerate(files):
            group = index % 80 if kind == "groups" else index
            writer.writerow([path, path.parent.name, "test" if 76 <= index < 80 else "train", f"g{group}"])

    def set_aside(run):
        totals = read_checkpoint(run).totals
        return sum(total.images for total in totals), sum(total.calibration.images for total in totals)

    toy.run(encoders, tmp_path / "labels.csv", tmp_path / "run")
    write_folders(tmp_path / "single" / "train", np.uint8(scenes[40:76]), ["ant", "bee"] * 18)
    write_folders(tmp_path / "single" / "test", np.uint8(scenes[76:]), ["ant", "bee"] * 2)
    toy.run(encoders, tmp_path / "single", tmp_path / "alone")
    assert set_aside(tmp_path / "run") == (116, set_aside(tmp_path / "alone")[1])
    assert set_aside(tmp_path / "alone")[1] > 0
