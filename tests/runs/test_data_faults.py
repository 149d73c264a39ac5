"""What the checks of the data mean for whole runs: in their results, and in every later command."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import toy_encoders
from data.samples import save, scene, write_bursts, write_scenes, write_thermal
from fleet.in_memory import MemoryFleet, StillWaiting
from fleet.sites import ROSTER
from months import TINY, train
from recorder import Recorder

import drod
from drod._utils.errors import DrodError
from drod._utils.files import read_toml
from drod.runs.held_out import SEEN_FILE, read_held_out, read_seen

ONE_TASK = {"data.tasks": 1}


def as_version_one(run):
    """Take from a run what version 0.1 did not write."""
    new = ("layout", "path_column", "max_skipped", "near_copies", "intensity_range")
    lines = (run / "config.toml").read_text().splitlines()
    (run / "config.toml").write_text("\n".join(line for line in lines if not line.startswith(new)))
    (run / SEEN_FILE).unlink()
    return run


@pytest.fixture(scope="module")
def own_split(tmp_path_factory):
    """A run on 40 training and 10 test images."""
    root = tmp_path_factory.mktemp("own_split")
    write_scenes(root / "data/train", range(40))
    write_scenes(root / "data/test", range(40, 50))
    train(root / "data", root / "run", ONE_TASK)
    return root


def test_a_run_shows_what_it_read_and_keeps_the_warnings(tmp_path):
    write_scenes(tmp_path / "data", range(30))
    (tmp_path / "data/cat/bad.jpg").touch()
    display = Recorder()
    results = drod.run(
        "demo", data=tmp_path / "data", out=tmp_path / "data/run", overrides=TINY, display=display
    )
    assert "(class folders)" in display.notes[0]
    assert "2 classes: cat (" in display.notes[0]
    assert "cat/bad.jpg" in results.warnings[0]
    assert "cat/bad.jpg" in (tmp_path / "data/run/report.html").read_text(encoding="utf-8")
    assert train(tmp_path / "data", tmp_path / "data/run").classes == results.classes


def test_extending_scores_nothing_that_was_trained_on(own_split, tmp_path):
    shutil.copytree(own_split / "data/train", tmp_path / "more")
    write_scenes(tmp_path / "more", range(100, 120), ["fox"])
    results = drod.extend(own_split / "run", data=tmp_path / "more", out=tmp_path / "second")
    assert results.tiers[0].test_images[:2] == (5, 5)
    assert "An earlier run trained on" in results.warnings[0]
    # The record passes on, and a task with nothing new is scored on the old test images.
    third = drod.extend(tmp_path / "second", data=own_split / "data/train", out=tmp_path / "third")
    assert third.tiers[0].test_images == results.tiers[0].test_images
    assert None not in third.tiers[0].class_il_matrix[-1]


def test_evaluating_leaves_out_what_was_trained_on(own_split, tmp_path):
    write_scenes(tmp_path, [0, 1, 60, 61, 62])
    save(tmp_path / "cat/lossy.jpg", scene(2), quality=80)
    found = drod.evaluate(own_split / "run", data=tmp_path)
    assert (sum(found.images), found.trained_images) == (3, 3)
    assert "cat/0.png, cat/lossy.jpg" in found.warnings[0]
    everything = drod.evaluate(own_split / "run", data=own_split / "data/train")
    assert (sum(everything.images), everything.trained_images) == (40, 40)
    assert "too high" in everything.warnings[0]
    assert drod.evaluate(own_split / "run", data=own_split / "data").warnings == ()


def test_predicting_names_an_unreadable_file_and_goes_on(own_split, tmp_path):
    write_scenes(tmp_path, [0, 2])
    (tmp_path / "cat/1.png").touch()
    predictions = drod.predict(own_split / "run", tmp_path, display=(display := Recorder()))
    assert [prediction.path.name for prediction in predictions] == ["0.png", "2.png"]
    assert "1.png (damaged" in display.warnings[0]


def test_a_stored_record_of_seen_images_still_recognises_them(own_split, tmp_path):
    shutil.copytree(own_split / "run", tmp_path / "run")
    shutil.copy(Path(__file__).parents[1] / "data/files/seen.safetensors", tmp_path / "run" / SEEN_FILE)
    assert [len(own) for own in read_seen(tmp_path / "run")] == [4, 2]
    write_scenes(tmp_path / "new", [0, 6, 7])
    save(tmp_path / "new/cat/lossy.jpg", scene(2), quality=80)
    assert drod.evaluate(tmp_path / "run", data=tmp_path / "new").trained_images == 2


def test_the_intensity_range_goes_with_the_model(tmp_path):
    write_thermal(tmp_path / "data")
    results = drod.run(data=tmp_path / "data", out=tmp_path / "run", overrides=TINY | ONE_TASK)
    assert results.config.data.intensity_range == (29_190, 29_379)
    alone = drod.evaluate(tmp_path / "run", data=tmp_path / "data")
    assert alone.tiers == drod.evaluate(tmp_path / "run").tiers
    drod.export(tmp_path / "run", out=tmp_path / "model.pt2")
    assert b"[29190.0, 29379.0]" in (tmp_path / "model.pt2").read_bytes()
    with pytest.raises(DrodError, match=r"cannot change data\.intensity_range"):
        drod.extend(
            tmp_path / "run",
            data=tmp_path / "data",
            out=tmp_path / "more",
            overrides={"data.intensity_range": [0, 1]},
        )


@pytest.mark.usefixtures("no_report")
def test_the_frozen_learner_gets_the_same_checks_but_no_warning_of_flips(encoders, tmp_path):
    write_thermal(tmp_path / "data")
    for old, new in (("empty", "left"), ("seal", "right")):
        (tmp_path / "data" / old).rename(tmp_path / "data" / new)
    (tmp_path / "data/left/bad.tif").touch()
    results = toy_encoders.run(encoders, tmp_path / "data", tmp_path / "run")
    assert results.config.data.intensity_range == (29_190, 29_379)
    assert "left/bad.tif" in results.warnings[0]
    assert "data.flip" not in " ".join(results.warnings)
    assert (
        drod.evaluate(tmp_path / "run", data=tmp_path / "data").tiers == drod.evaluate(tmp_path / "run").tiers
    )
    found = drod.inspect(tmp_path / "data", overrides={"model.encoders": encoders})
    assert found.fingerprint == results.data_fingerprint


def test_a_run_of_version_one_keeps_its_held_out_images_and_its_cropping(tmp_path):
    write_bursts(tmp_path / "data", 10)
    for seed in range(20, 50):
        save(tmp_path / "data/fox" / f"{seed}.png", scene(seed, (96, 36)))
    overrides, old = TINY | ONE_TASK, {"data.near_copies": "ignore", "data.resize": "crop"}
    first = drod.run(data=tmp_path / "data", out=tmp_path / "run", overrides=overrides | old)
    (as_version_one(tmp_path / "run") / "results.json").unlink()
    again = drod.run(data=tmp_path / "data", out=tmp_path / "run", overrides=overrides)
    assert (again.data_fingerprint, again.config.data.resize) == (first.data_fingerprint, "crop")
    drod.extend(tmp_path / "run", data=tmp_path / "data", out=tmp_path / "second")
    np.testing.assert_array_equal(*(read_held_out(tmp_path / name).images for name in ("run", "second")))


@pytest.mark.usefixtures("no_report")
def test_a_run_of_version_one_keeps_class_folders_that_now_look_like_sites(tmp_path):
    write_scenes(tmp_path / "data/north", range(20))
    write_scenes(tmp_path / "data/south", range(20, 40))
    run = tmp_path / "run"
    first = train(tmp_path / "data", run, ONE_TASK | {"data.layout": "folders"})
    (as_version_one(run) / "results.json").unlink()
    assert set(drod.inspect(tmp_path / "data").classes) == {"cat", "dog"}
    again = drod.run(run / "config.toml", out=run)
    assert (again.data_fingerprint, set(again.classes)) == (first.data_fingerprint, {"north", "south"})


@pytest.mark.usefixtures("no_report")
def test_a_device_checks_its_own_images_and_scores_nothing_that_it_trained_on(own_split, tmp_path):
    real = MemoryFleet(tmp_path, dict.fromkeys(ROSTER, own_split / "data"), ONE_TASK)
    real.run()
    for name in ROSTER:
        real.switch_on(name, own_split / "data/train")
    real.run(out=tmp_path / "second", extend=real.out)
    assert len(read_held_out(real.folders["hall"]).labels) == 10


def test_a_device_with_another_intensity_range_is_refused(own_split, tmp_path):
    real = MemoryFleet(tmp_path, dict.fromkeys(ROSTER, own_split / "data"), ONE_TASK)
    real.switch_on("hall", own_split / "data", {"data.intensity_range": [0, 4095]})
    with pytest.raises(StillWaiting):
        real.run(deadline=1, quorum=0.5)
    assert "data.intensity_range" in str(real.clients["hall"].refusal)


def test_inspecting_needs_no_pytorch_and_prints_json_alone(own_split, tmp_path):
    blocked = "import sys; sys.modules.update(torch=None, pyarrow=None); import drod.cli; drod.cli.main()"
    shutil.copytree(own_split / "data", tmp_path / "data")
    write_scenes(tmp_path / "data/train", [70, 71], ["<b>fox"])
    arguments = ["inspect", tmp_path / "data", "--json", "--page", tmp_path / "page.html"]
    found = json.loads(
        subprocess.run([sys.executable, "-c", blocked, *arguments], capture_output=True, check=True).stdout
    )
    known = {"train": 20, "test": 5}
    assert found["classes"] == {"<b>fox": {"train": 2, "test": 0}, "cat": known, "dog": known}
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert (page.count("<img"), "<b>&lt;b&gt;fox</b>" in page) == (22, True)
    with pytest.raises(DrodError, match="exists already"):
        drod.inspect(tmp_path / "data", page=tmp_path / "data/train/cat/0.png")


def test_a_pasted_space_in_toml_is_named(tmp_path):
    (tmp_path / "a.toml").write_text("[train]\nrounds\u00a0= 5\n", encoding="utf-8")
    with pytest.raises(DrodError, match=r"line 2.*no-break space \(U\+00A0\)"):
        read_toml(tmp_path / "a.toml")


@pytest.mark.usefixtures("no_report")
def test_a_stored_run_keeps_its_held_out_images_although_its_folders_are_now_groups(encoders, tmp_path):
    for day in range(5):
        write_scenes(tmp_path / "data", range(8 * day, 8 * day + 8), [f"cat/day {day}", f"dog/day {day}"])
    first = toy_encoders.run(encoders, tmp_path / "data", tmp_path / "run", {"data.reader": 1})
    config = tmp_path / "run/config.toml"
    config.write_text(config.read_text().replace("reader = 1\n", ""))
    (tmp_path / "run/results.json").unlink()
    again, new = (toy_encoders.run(encoders, tmp_path / "data", tmp_path / name) for name in ("run", "new"))
    assert first.data_fingerprint == again.data_fingerprint != new.data_fingerprint


@pytest.mark.usefixtures("no_report")
def test_an_extension_takes_the_level_of_the_runs_classes_and_stops_flipping_mirrored_ones(tmp_path):
    write_scenes(tmp_path / "first", range(12), ["left", "stop"])
    train(tmp_path / "first", tmp_path / "run", ONE_TASK | {"data.flip": True})
    write_scenes(tmp_path / "more", range(20, 38), ["round/stop", "round/yield", "arrow/right"])
    results = drod.extend(tmp_path / "run", data=tmp_path / "more", out=tmp_path / "second")
    assert (set(results.classes), results.config.data.flip) == ({"left", "right", "stop", "yield"}, False)
