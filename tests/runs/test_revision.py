"""`drod classes` and `drod forget` on a finished run, and corrections through `drod extend`."""

import shutil

import months
import numpy as np
import pytest
import toy_encoders as toy
from fleet.watched import whole_totals
from PIL import Image

import drod
from drod._utils.machine import cache_folder
from drod.runs.held_out import read_held_out
from drod.trained.checkpoint import read_checkpoint

NAMES = ["ant", "bee", "cat", "dog"]
ONE_CLIENT = {"fleet.clients": [1, 0], "data.image_size": 8}


def write_photos(root, seed=0):
    for split, count in (("train", 15), ("test", 4)):
        for index, (image, label) in enumerate(zip(*toy.photos(NAMES, count, [seed, count]), strict=True)):
            (root / split / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(root / split / label / f"{seed}-{index}.png")
    return root


def move(file, label):
    file.parent.with_name(label).mkdir(exist_ok=True)
    return file.rename(file.parent.with_name(label) / file.name)


@pytest.fixture
def frozen(encoders, tmp_path):
    """Makes a run on the photos as they stand."""
    write_photos(tmp_path / "photos")

    def run(name, overrides=None):
        toy.run(encoders[1:], tmp_path / "photos", tmp_path / name, ONE_CLIENT | (overrides or {}))
        return tmp_path / name

    return run


def files_with(content, *folders):
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [path for path in paths if content in path.read_bytes()]


def test_forgetting_gives_the_run_that_never_had_the_photos(frozen, tmp_path, command):
    run = frozen("run")
    (gone := tmp_path / "gone").mkdir()
    for file in [*sorted(tmp_path.glob("photos/train/*/*"))[::6], next(tmp_path.glob("photos/test/*/*"))]:
        held_out = file.rename(gone / f"{file.parent.parent.name}-{file.name}")
    code, text, _ = command("forget", run, gone, "--out", tmp_path / "without")
    assert (code, "kept 10 photos of these from its training, and 1 as held-out" in text) == (0, True)
    assert not files_with(np.asarray(Image.open(held_out)).tobytes(), tmp_path / "without", cache_folder())
    never = frozen("never")
    toy.assert_same_model(tmp_path / "without", never)
    assert (
        drod.read_results(tmp_path / "without").tiers[0].probabilities
        == drod.read_results(never).tiers[0].probabilities
    )


@pytest.mark.usefixtures("no_report")
def test_a_merge_gives_the_run_on_merged_folders_and_the_old_folders_extend_it(frozen, tmp_path):
    run = frozen("run")
    assert (
        sorted(drod.classes(run, rename={"ant": "insect", "bee": "insect"}, out=tmp_path / "merged"))[-1]
        == "insect"
    )
    drod.extend(tmp_path / "merged", data=write_photos(tmp_path / "photos", seed=1), out=tmp_path / "more")
    for file in [*tmp_path.glob("photos/*/ant/*"), *tmp_path.glob("photos/*/bee/*")]:
        move(file, "insect")
    for folder in [*tmp_path.glob("photos/*/ant"), *tmp_path.glob("photos/*/bee")]:
        folder.rmdir()
    toy.assert_same_model(tmp_path / "more", frozen("anew"))


@pytest.mark.usefixtures("no_report")
def test_a_retired_class_is_no_answer_and_forgetting_its_photos_leaves_nothing_of_it(frozen, tmp_path):
    drod.classes(frozen("run"), retire="dog", out=tmp_path / "retired")
    assert "dog" not in {found.label for found in drod.predict(tmp_path / "retired", tmp_path / "photos")}
    drod.forget(tmp_path / "retired", tmp_path / "photos/train/dog", out=tmp_path / "without")
    for folder in tmp_path.glob("photos/*/dog"):
        shutil.rmtree(folder)
    toy.assert_same_model(tmp_path / "without", frozen("anew"))


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("overrides", [{}, {"privacy.secure_aggregation": True, "fleet.clients": [3, 0]}])
def test_a_photo_that_extend_gets_under_another_label_is_corrected(frozen, tmp_path, overrides):
    run = frozen("run", overrides)
    for file in sorted(tmp_path.glob("photos/*/ant/*"))[::4]:
        move(file, "bee")
    results = drod.extend(run, data=tmp_path / "photos", out=tmp_path / "corrected")
    assert any("4 of the images were learnt under other labels" in warning for warning in results.warnings)
    np.testing.assert_equal(whole_totals(tmp_path / "corrected"), whole_totals(frozen("anew")))
    scored = dict(zip(results.classes, results.tiers[0].test_images, strict=True))
    assert (scored["ant"], scored["bee"]) == (3, 5)


@pytest.mark.usefixtures("no_report")
def test_under_differential_privacy_edits_add_no_noise_and_forget_says_what_stays(frozen, tmp_path):
    from drod.frozen.checkpoint import read_checkpoint

    run = frozen("run", {"privacy.epsilon": 8, "privacy.classes": NAMES})
    drod.classes(run, rename={"ant": "emmet"}, out=tmp_path / "renamed")
    told = drod.forget(tmp_path / "renamed", tmp_path / "photos/train/ant", out=tmp_path / "without")
    assert "noisy sums stay" in told.limits[0]
    np.testing.assert_equal(read_checkpoint(tmp_path / "without").noisy, read_checkpoint(run).noisy)
    assert (
        "ant"
        not in drod.extend(tmp_path / "without", data=tmp_path / "photos", out=tmp_path / "more").classes
    )


@pytest.mark.parametrize("method", ["er", "derpp", "bic", "icarl"])
def test_a_trained_run_is_edited_and_its_buffers_follow(tmp_path, method, request):
    if method != "er":
        request.getfixturevalue("no_report")
    photos = months.write_colours(tmp_path / "photos", months.FIRST)
    months.train(photos, tmp_path / "run", {"continual.method": method, "continual.buffer": 96})
    drod.classes(tmp_path / "run", rename={"red": "rose"}, out=tmp_path / "renamed")
    before, after = (drod.predict(tmp_path / name, photos / "test") for name in ("run", "renamed"))
    assert [(old.label.replace("red", "rose"), old.probability) for old in before] == [
        (new.label, new.probability) for new in after
    ]
    assert sorted(
        drod.classes(tmp_path / "renamed", rename={"blue": "green"}, retire="yellow", out=tmp_path / "merged")
    ) == ["green", "rose"]
    assert len(read_held_out(tmp_path / "merged").labels) == 12
    told = drod.forget(tmp_path / "merged", photos / "train/blue", out=tmp_path / "without")
    assert "Trained weights keep" in told.limits[0]
    moved = move(next((photos / "train/red").iterdir()), "green")
    shutil.rmtree(photos / "train/blue")
    drod.extend(tmp_path / "without", data=photos, out=tmp_path / "more")

    def labels_of(run, file):
        state = read_checkpoint(tmp_path / run)
        pairs = (pair for client in state.clients for pair in zip(client.images, client.labels, strict=True))
        return {
            state.history.classes[label]
            for image, label in pairs
            if (image.numpy() == Image.open(file)).all()
        }

    assert labels_of("without", moved) == {"rose"}
    assert labels_of("more", moved) <= {"green"}
    assert not any(
        image[..., 2].min() > 150
        for client in read_checkpoint(tmp_path / "without").clients
        for image in client.images
    )


@pytest.mark.usefixtures("no_report")
def test_mistakes_are_named(frozen, tmp_path, command):
    run = frozen("run")
    (tmp_path / "text.png").write_text("no picture")
    mistakes = {
        "with --out": ["classes", run, "--retire", "ant"],
        "a folder outside it": ["classes", run, "--retire", "ant", "--out", run / "new"],
        "does not exist": ["forget", run, tmp_path / "typo.png", "--out", tmp_path / "new"],
        "none of these can be read": ["forget", run, tmp_path / "text.png", "--out", tmp_path / "new"],
        "not a client's folder": ["forget", tmp_path, tmp_path / "photos"],
    }
    for told, arguments in mistakes.items():
        code, _, errors = command(*arguments)
        assert (code, told in errors) == (2, True), errors
    assert not (tmp_path / "new").exists()
