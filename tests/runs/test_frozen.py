"""Whole runs of the frozen learner, with hand-built encoders."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import toy_encoders as toy
from PIL import Image

import drod
from drod.frozen.checkpoint import read_checkpoint
from drod.frozen.records import batch_records

pytestmark = pytest.mark.usefixtures("no_report")

NAMES = [f"c{number}" for number in range(10)]
THREE = {"data.tasks": 3}
NATURAL = {"data.partition": "natural", "fleet.roster": toy.ROSTER}


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    """Rows of a manifest: 200 training photos of four clients, and 40 test photos."""
    folder, rows = tmp_path_factory.mktemp("photos"), []
    for split, count, seed in (("train", 20, 0), ("test", 4, 1)):
        for index, (image, name) in enumerate(zip(*toy.photos(NAMES, count, seed), strict=True)):
            Image.fromarray(image).save(path := folder / f"{split}{index}.png")
            rows.append([path, name, list(toy.ROSTER)[index % 4], split])
    return rows


def manifest(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["path", "label", "client", "split"], *rows])
    return path


def test_it_learns_and_says_what_it_chose(encoders, toy_photos, tmp_path):
    notes = tiny.Notes()
    results = toy.run(encoders, toy_photos, tmp_path, display=notes)
    assert min(tier.class_il for tier in results.tiers) > 70
    assert [tier.features for tier in results.tiers] == [28, 22, 12]
    assert results.config.data.image_size == 8  # no photo is as large as the largest encoder's input
    assert any("data.image_size = 8" in note and "data.tasks = 1" in note for note in notes.notes)
    assert all(tier.probabilities.calibrated for tier in results.tiers)
    assert sum(total.images for total in read_checkpoint(tmp_path).totals) == 360
    assert drod.run(tmp_path / "config.toml", out=tmp_path) == results


def test_the_number_of_tasks_does_not_change_the_clients_that_are_chosen(encoders, tmp_path):
    data = toy.write_npz(tmp_path / "many.npz", toy.photos(NAMES, 70), toy.photos(NAMES, 1, seed=1))
    for tasks in (1, 10):
        tiers = drod.plan("frozen", data=data, overrides={"model.encoders": encoders, "data.tasks": tasks})
        assert [tier.clients for tier in tiers] == [3, 3, 4]


def test_one_task_ten_tasks_any_order_and_many_extensions_give_the_same_totals(encoders, listed, tmp_path):
    whole = manifest(tmp_path / "whole.csv", listed)
    toy.run(encoders, whole, tmp_path / "one", NATURAL | {"data.tasks": 1})
    for seed in (0, 1):
        toy.run(encoders, whole, tmp_path / f"ten{seed}", NATURAL | {"data.tasks": 10, "seed": seed})
        toy.assert_same_model(tmp_path / "one", tmp_path / f"ten{seed}")

    # Each step has new photos of any classes, and some that came before.
    order = np.random.default_rng(0).permutation(200)
    for step in range(8):
        rows = [listed[index] for index in order[max(0, 25 * step - 5) : 25 * step + 25]]
        rows += [row for row in listed[200:] if row[1] in {label for _, label, *_ in rows}]
        data, out = manifest(tmp_path / f"{step}.csv", rows), tmp_path / f"step{step}"
        if step:
            last = drod.extend(tmp_path / f"step{step - 1}", data=data, out=out)
        else:
            toy.run(encoders, data, out, NATURAL)
    toy.assert_same_model(tmp_path / "one", out)
    assert any(warning.startswith("5 of the training images are copies") for warning in last.warnings)
    first = drod.read_results(tmp_path / "one")
    assert [tier.probabilities.threshold for tier in last.tiers] == [
        t.probabilities.threshold for t in first.tiers
    ]
    assert [tier.by_client for tier in last.tiers] == [tier.by_client for tier in first.tiers]
    assert {name: own.images for name, own in last.tiers[0].by_client.items()} == dict.fromkeys(
        toy.ROSTER, 10
    )


@pytest.mark.parametrize(
    "folders",
    [
        ("shed/gnu", "shed/yak"),
        ("shed/gnu",),
        ("shed/gnu", "yard/yak"),
        ("train/shed/gnu", "train/shed/yak"),
        ("shed/gnu", "shed/yak", "yard/gnu", "yard/yak"),
    ],
)
def test_an_extension_knows_the_folders_of_its_sites_however_few(encoders, listed, tmp_path, folders):
    toy.run(encoders, manifest(tmp_path / "first.csv", listed), tmp_path / "first", NATURAL)
    for seed, folder in enumerate(tmp_path / "new" / name for name in folders):
        folder.mkdir(parents=True)
        for index, image in enumerate(toy.photos([folder.name], 10, seed)[0]):
            Image.fromarray(image).save(folder / f"{index}.png")
    results = drod.extend(tmp_path / "first", data=tmp_path / "new", out=tmp_path / "second")
    assert sorted(results.classes[10:]) == sorted({name[-3:] for name in folders})
    assert not any("data.layout" in warning for warning in results.warnings)
    before, after = (
        [total.images for total in read_checkpoint(tmp_path / run).totals] for run in ("first", "second")
    )
    assert np.subtract(after, before).tolist() == [
        0,
        0,
        10 * len(folders) - sum(results.tiers[0].test_images[10:]),
    ]


def test_a_copy_counts_once_even_at_another_client(encoders, toy_photos, tmp_path):
    with np.load(toy_photos) as data:
        twice = [np.concatenate([data[name]] * 2) for name in ("x_train", "y_train")]
        doubled = toy.write_npz(tmp_path / "twice.npz", twice, (data["x_test"], data["y_test"]))
    toy.run(encoders, doubled, tmp_path / "run")
    drod.extend(tmp_path / "run", data=toy_photos, out=tmp_path / "again", overrides={"seed": 5})
    assert sum(total.images for total in read_checkpoint(tmp_path / "run").totals) == 360
    toy.assert_same_model(tmp_path / "run", tmp_path / "again")


def test_the_test_split_has_no_say_in_the_heads_and_can_refute_a_threshold(encoders, toy_photos, tmp_path):
    with np.load(toy_photos) as data:
        train, wrong = (data["x_train"], data["y_train"]), (data["x_test"], data["y_test"][::-1])
    held = toy.run(encoders, toy_photos, tmp_path / "right")
    failed = toy.run(encoders, toy.write_npz(tmp_path / "wrong.npz", train, wrong), tmp_path / "wrong")
    np.testing.assert_equal(toy.heads(tmp_path / "right"), toy.heads(tmp_path / "wrong"))
    assert all(tier.probabilities.threshold for tier in held.tiers)
    assert not any(tier.probabilities.threshold for tier in failed.tiers)


def test_a_run_resumes_and_extends_with_neither_its_encoders_nor_the_cache(
    encoders, toy_photos, tmp_path, monkeypatch
):
    own = [shutil.copy(path, tmp_path) for path in encoders]
    whole = toy.run(own, toy_photos, tmp_path / "whole", THREE)
    with pytest.raises(KeyboardInterrupt):
        toy.run(own, toy_photos, tmp_path / "cut", THREE, display=tiny.Notes(stop_after=2))

    toy.save(toy.encoder(12, 6, seed=9), own[0])
    with pytest.raises(drod.DrodError, match=r"e12\.onnx has changed .* cannot be mixed"):
        toy.run(own, toy_photos, tmp_path / "cut", THREE)
    for path in tmp_path.glob("*.onnx"):
        path.unlink()
    monkeypatch.setenv("DROD_CACHE", str(tmp_path / "empty cache"))
    resumed = drod.run(tmp_path / "cut" / "config.toml", out=tmp_path / "cut")
    assert tiny.measured(resumed) == tiny.measured(whole)
    assert len((tmp_path / "cut" / "rounds.jsonl").read_text().splitlines()) == 3

    more = toy.write_npz(tmp_path / "more.npz", toy.photos(["gnu"], 20), toy.photos(["gnu"], 10, seed=1))
    extended = drod.extend(tmp_path / "cut", data=more, out=tmp_path / "more", overrides={"model.penalty": 2})
    assert min(tier.new for tier in extended.extension.tiers) >= 50
    with pytest.raises(drod.DrodError, match=r"cannot change model\.encoders"):
        drod.extend(tmp_path / "cut", data=more, out=tmp_path / "x", overrides={"model.encoders": own[::-1]})


def test_the_stored_sample_of_this_format_opens_scores_and_extends(tmp_path, monkeypatch):
    """Never write the sample again: a new format gets a new one."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "samples" / "frozen", tmp_path / "copy"))
    results, state = drod.read_results("finished"), read_checkpoint(Path("finished"))
    assert [(tier.test_hits, tier.probabilities.threshold) for tier in results.tiers] == [
        ((7, 8, 8), 0.43),
        ((7, 7, 8), 0.43),
    ]
    assert [tier.hits for tier in drod.evaluate("finished").tiers] == [(7, 8, 8), (7, 7, 8)]
    Path("batches").mkdir()
    Path("batch.safetensors").rename("batches/first.safetensors")
    np.testing.assert_equal(batch_records(Path())["first"], state.inherited[0])
    more = toy.write_npz(tmp_path / "more.npz", toy.photos(["gnu"], 20), toy.photos(["gnu"], 5, seed=1))
    drod.extend("finished", data=more, out="more")
    assert sum(total.images for total in read_checkpoint(Path("more")).totals) == 180 + 20


def test_few_photos_and_tiers_without_clients(encoders, tmp_path):
    train = [part[:9] for part in toy.photos(["a", "b", "lone"], 4)]
    data = toy.write_npz(tmp_path / "few.npz", train, toy.photos(["a", "b"], 3, seed=1))
    results = toy.run(encoders, data, tmp_path / "run", {"fleet.clients": [0, 20, 0]})
    assert results.tiers[0].test_hits == results.tiers[1].test_hits
    assert results.tiers[0].probabilities == results.tiers[1].probabilities
    assert any("tier 0's encoder, so it is the same as tier 1" in warning for warning in results.warnings)
    assert sum("uncalibrated" in warning for warning in results.warnings) == 1
    assert not any(tier.probabilities.calibrated for tier in results.tiers)


def test_the_limits_on_classes_and_features(encoders, tmp_path):
    data = toy.write_npz(
        tmp_path / "many.npz", *[toy.photos(list(map(str, range(4001))), 1, seed) for seed in (0, 1)]
    )
    with pytest.raises(drod.DrodError, match="4,001 classes, and frozen encoders take up to 4,000"):
        toy.run(encoders, data, tmp_path / "run")
    with pytest.raises(drod.DrodError, match="8,193 features together, over the limit of 8,192"):
        toy.run([toy.save(toy.encoder(4, 8193), tmp_path / "wide.onnx")], data, tmp_path / "run")


@pytest.mark.parametrize(
    ("key", "value"),
    {
        "train.lr": 0.5,
        "method.recipe": "plus",
        "continual.buffer": 10,
        "model.width": 8,
        "data.flip": False,
        "fleet.budgets": [1, 0.5, 0.1],
        "fleet.participation": 0.5,
        "plugins": ["mine.py"],
        "options.derpp.alpha": 1,
        "runtime.device": "cuda",
    }.items(),
)
def test_a_setting_that_means_nothing_here_is_refused_by_name(key, value):
    with pytest.raises(drod.DrodError, match=f"no use for .*{key}"):
        drod.load_settings("frozen", {key: value})


def test_settings_at_their_defaults_and_the_number_of_tiers():
    assert drod.load_settings("frozen", {"train.lr": 0.1, "runtime.device": "cpu"}).learner == "frozen"
    two = drod.load_settings(
        drod.load_settings("frozen"), {"model.encoders": ["a@8", "b.onnx"], "fleet.clients": [1, 2]}
    )
    assert list(two.fleet.members().values()) == [0, 1, 1]
    faults = {
        r"model\.encoders has 1 tiers": ("frozen", {"model.encoders": ["a@8"], "fleet.clients": [1, 1]}),
        "Give a timm name with a size": ("frozen", {"model.encoders": ["resnet18"]}),
        "cannot take '../a@8'": ("frozen", {"model.encoders": ["../a@8"]}),
        "repeats an encoder": ("frozen", {"model.encoders": ["a@8", "a@8"]}),
        r"Only frozen encoders use model\.penalty": ("demo", {"model.penalty": 2}),
    }
    for message, arguments in faults.items():
        with pytest.raises(drod.DrodError, match=message):
            drod.load_settings(*arguments)


def test_a_sweep_and_its_report(encoders, toy_photos, tmp_path):
    (grid := tmp_path / "grid.toml").write_text(
        'base = "frozen"\nseeds = [0]\n[axes]\n"model.penalty" = [1, 10]\n'
    )
    said, own = tiny.Notes(), {"model.encoders": encoders}
    outcome = drod.sweep(grid, data=toy_photos, out=tmp_path / "sweep", overrides=own, display=said)
    assert not outcome.failed
    assert sum("data.image_size = 8" in note for note in said.notes) == 1
    cells = {run.config.model.penalty: run for run in outcome.finished.values()}
    assert tiny.measured(cells[1]) == tiny.measured(toy.run(encoders, toy_photos, tmp_path / "alone"))
    drod.report(tmp_path / "sweep", out=tmp_path / "report")
    page = (tmp_path / "report" / "report.html").read_text(encoding="utf-8")
    assert "Frozen encoders, model.penalty = 10" in page
    assert cells[1].tiers[0].probabilities.temperature != cells[10].tiers[0].probabilities.temperature


def test_running_predicting_and_exporting_import_no_pytorch(encoders, toy_photos, listed, tmp_path):
    program = f"""
import sys; sys.modules["torch"] = None
import drod
drod.plan("frozen", data={str(toy_photos)!r}, overrides={{"model.encoders": {encoders}}})
drod.run("frozen", data={str(toy_photos)!r}, out="run", overrides={{"model.encoders": {encoders}}})
drod.predict("run", {str(listed[0][0])!r}), drod.evaluate("run"), drod.export("run", out="tier.onnx")
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    page = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert all(title in page for title in ("Commonest confusions", "Leaving out unsure images", "Encoders"))


def test_a_tier_that_is_over_its_limit_of_memory_is_refused(encoders, toy_photos, tmp_path):
    def plan(*limits):
        given = {"model.encoders": encoders, "data.image_size": 8, "fleet.limits": limits}
        return drod.plan("frozen", data=toy_photos, overrides=given)

    needed = plan()[2].process_bytes
    assert plan("1", "1GB memory", f"{needed} bytes of memory") == plan()
    with pytest.raises(drod.DrodError, match="tier 2 needs about"):
        plan("1", "1", f"{needed - 1} B RAM")
    with pytest.raises(drod.DrodError, match="tier 1 needs about"):
        toy.run(encoders, toy_photos, tmp_path, {"fleet.limits": ["1", "50MB memory", "1"]})
    with pytest.raises(drod.DrodError, match="takes only memory"):
        plan("1", "1", "2MB")
    with pytest.raises(drod.DrodError, match="one limit for each tier"):
        plan("1GB memory")
