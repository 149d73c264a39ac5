"""Moved photos, edited classes, forgotten photos, changed tiers, and restores of either side."""

import shlex
import shutil
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import toy_encoders as toy
from fleet.watched import key_of
from onnx import helper
from PIL import Image

import drod
from drod import fleet
from drod._utils.machine import cache_folder
from drod.fleet.service.record import ServiceFolder
from drod.learners import open_model
from drod.trained.state_store import StateStore

SITES = ("hall", "porch", "shed")
CLASSES = ["ant", "bee", "cat", "dog"]


@pytest.fixture
def trained(make_fleet):
    made = make_fleet("trained", {"continual.buffer": 300, "train.rounds": 1}, margin=100)
    for name in SITES:
        made.drop(name, CLASSES, 6)
    assert made.settle().version == 1
    return made


def buffered(made, name):
    """Each class in a client's replay buffer, by the first digits of the photo's key."""
    record = ServiceFolder(made.out).read()
    state = StateStore(made.folders[name], record.kept[record.in_service].runs[name]).latest()
    classes = drod.read_results(made.version()).classes
    pairs = zip(state.images.numpy(), state.labels.tolist(), strict=True)
    return sorted((key_of(image).hex()[:12], classes[label]) for image, label in pairs)


def files_with(content, *folders):
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [path for path in paths if content in path.read_bytes()]


def features_of(made, name, file):
    (path,) = (made.folders[name] / "watch").glob("*.sqlite")
    with closing(sqlite3.connect(path)) as database:
        rows = database.execute("SELECT key, features FROM contents")
        return next(features for key, features in rows if key.hex().startswith(file.stem))


def test_a_moved_photo_is_corrected_in_the_next_version(frozen):
    moved = [frozen.move(file, "dog") for file in frozen.trained_files("hall")[:2]]
    status = frozen.settle()
    assert (status.version, status.batches[4].corrected, status.devices[0].learnt) == (2, 2, 60)
    assert {label for key, label, _ in frozen.learnt("hall") if key.hex()[:12] == moved[0].stem} == {"dog"}
    frozen.assert_totals_are_one_runs()


def test_a_folder_that_the_sites_rename_in_turn_leaves_a_class_without_photos(frozen, command):
    for name in SITES:
        (frozen.photos_of(name) / "ant").rename(frozen.photos_of(name) / "emmet")
        status = frozen.settle()
    assert (status.classes_without_photos, status.versions[4].classes) == (["ant"], 4)
    frozen.assert_totals_are_one_runs()
    assert command(*status.next_steps[0].command.split()[1:])[0] == 0
    assert frozen.settle().former_names == {"ant": None}


def test_classes_are_renamed_merged_and_retired_and_old_folders_go_on(frozen, command):
    edits = ["--rename", "ant=insect", "--rename", "Bee=insect", "--retire", "dog"]
    assert command("classes", frozen.server.path, *edits)[0] == 0
    assert frozen.settle().classes == ["cat", "insect"]
    new, *_ = frozen.drop("shed", ["bee", "ant", "dog"], 5, ["bee", "insect", "dog"], noise=9)
    status = frozen.settle()
    assert (status.classes, status.warnings) == (["cat", "insect"], [])
    assert drod.predict(frozen.folders["hall"], new)[0].label == "insect"
    frozen.assert_totals_are_one_runs()
    fleet.rollback(frozen.out, 1)
    assert frozen.settle().classes == CLASSES
    frozen.assert_totals_are_one_runs()


def test_mistaken_edits_are_named_and_change_nothing(frozen, command):
    drod.classes(frozen.out, rename={"ant": "emmet"})
    mistakes = {
        "Did you mean cat": ["--retire", "catt"],
        "is called emmet already": ["--rename", "ant=x"],
        "still stand for another class": ["--rename", "bee=ant"],
        "cannot be called": ["--rename", "bee=cat", "--rename", "cat=bee"],
        "named twice": ["--rename", "bee=x", "--retire", "bee"],
        "is empty": ["--rename", "bee= "],
        "takes OLD=NEW": ["--rename", "bee"],
        "no class.": [f"--retire={name}" for name in ("emmet", *CLASSES[1:])],
        "Name an edit": [],
        "--out goes with": ["--retire", "bee", "--out", "x"],
    }
    for told, arguments in mistakes.items():
        code, _, errors = command("classes", frozen.out, *arguments)
        assert (code, told in errors) == (2, True), errors
    assert sorted(drod.classes(frozen.out, rename={"emmet": "ant"})) == CLASSES
    assert fleet.status(frozen.out).former_names == {"emmet": "ant"}


def test_a_forgotten_photo_leaves_every_file_and_no_restore_brings_it_back(frozen, command):
    frozen.drop("porch", CLASSES, 2)
    frozen.settle()
    copies = {None: frozen.back_up(), "shed": frozen.back_up("shed")}
    file = frozen.trained_files("shed")[0]
    features = features_of(frozen, "shed", file)
    code, text, _ = command("forget", frozen.folders["shed"], file)
    assert (code, "The files themselves stay" in text) == (0, True)
    assert frozen.settle().kept == [3]
    for side, copy in copies.items():
        if not side:
            file = file.rename(frozen.root / file.name)
        else:
            file.rename(frozen.photos_of("shed") / "ant" / file.name)
        frozen.restore(copy, side)
        status = frozen.settle()
        assert ({device.version for device in status.devices}, status.kept) == ({4}, [4])
        assert [r.message.version for _, r, _ in frozen.traffic if r.message.type == "final model"][:1] == [4]
        assert status.devices[2].learnt == 59
        assert not files_with(features, frozen.folders["shed"], cache_folder() / "features")
    frozen.assert_totals_are_one_runs()


def test_a_restore_does_not_bring_back_what_a_revoked_site_forgot(frozen, command):
    copy = frozen.back_up()
    drod.forget(frozen.folders["shed"], frozen.trained_files("shed")[0])
    frozen.settle()
    fleet.revoke(frozen.server.path, "shed")
    status = frozen.restore(copy).settle()
    assert (status.version, status.owed_erasure) == (1, ["shed"])
    assert {device.version for device in status.devices} == {2}
    assert command(*shlex.split(status.next_steps[0].command)[1:])[0] == 0
    status = frozen.settle()
    assert (status.kept, status.warnings, {device.version for device in status.devices}) == ([3], [], {3})
    del frozen.folders["shed"]
    frozen.assert_totals_are_one_runs()


def test_too_many_photos_to_forget_at_once_are_refused(frozen, monkeypatch):
    monkeypatch.setattr("drod.runs.forgotten._MOST_PIXEL_BYTES", 10 * 8 * 8 * 3)
    with pytest.raises(drod.DrodError, match=r"These are 60 photos\. Name up to 10"):
        drod.forget(frozen.folders["shed"], frozen.photos_of("shed"))


def test_a_restored_server_regains_corrections_edits_and_photos_that_were_deleted_since(frozen):
    copy = frozen.back_up()
    frozen.move(frozen.trained_files("hall")[0], "dog")
    frozen.drop("shed", ["elk"], 10)
    drod.classes(frozen.out, rename={"bee": "wasp"})
    frozen.settle()
    frozen.drop("porch", CLASSES, 10, CLASSES[::-1])
    before = frozen.settle()
    shutil.rmtree(frozen.photos_of("shed") / "elk")
    status = frozen.restore(copy).settle()
    assert status.version > before.version
    assert (status.classes, status.batches[6].state) == (["ant", "cat", "dog", "elk", "wasp"], "held")
    assert [device.learnt for device in status.devices] == [60, 60, 70]
    frozen.assert_totals_are_one_runs()


def test_a_client_with_an_older_record_or_none_gets_it_back_from_the_server(frozen):
    files = frozen.drop("shed", ["elk"], 10)
    frozen.settle()
    frozen.switch_off("shed")
    shutil.rmtree(frozen.folders["shed"] / "watch")
    files[0].unlink()
    frozen.switch_on("shed")
    assert (frozen.settle().version, len(frozen.learnt("shed"))) == (2, 70)
    fleet.remove(frozen.out, 4)
    assert frozen.settle().devices[2].learnt == 60
    frozen.assert_totals_are_one_runs()


def test_a_client_that_has_lost_its_key_too_is_told_what_to_do(frozen):
    frozen.switch_off("shed")
    fleet.revoke(frozen.server.path, "shed")
    frozen.folders["shed"] = fleet.add(frozen.server.path, "shed", tier=1, out=frozen.root / "new")
    frozen.switch_on("shed")
    assert "enrol the client under another" in frozen.settle().warnings[0]


def test_a_device_changes_its_tier_and_its_earlier_photos_can_still_be_corrected(frozen, command):
    for name, tier in (("hall", 1), ("shed", 0)):
        assert command("fleet", "add", frozen.server.path, name, "--tier", tier)[0] == 0
    frozen.settle()
    assert [open_model(frozen.folders[name]).first_tier for name in SITES] == [1, 1, 0]
    for name in ("hall", "shed"):
        frozen.move(frozen.trained_files(name)[0], "dog")
        drod.forget(frozen.folders[name], frozen.trained_files(name)[1])
    new = {file.stem for file in frozen.drop("shed", CLASSES, 5)}
    assert [device.learnt for device in frozen.settle().devices] == [59, 60, 79]
    twin = {"hall": "shed", "shed": "hall", "porch": "porch"}  # a photo stays in the tier that learnt it
    frozen.assert_totals_are_one_runs(
        [
            (name if key.hex()[:12] in new else twin[name], key, label)
            for name in SITES
            for key, label, is_held_out in frozen.learnt(name)
            if not is_held_out
        ]
    )


def test_a_batch_in_doubt_is_held_and_judges_nothing_until_a_person_says_so(frozen):
    frames = np.random.default_rng(0).integers(0, 9, (200, 8, 8, 3), np.uint8)
    files = frozen.put("hall", frames, CLASSES * 50)
    frozen.drop("shed", CLASSES, 5)
    status = frozen.settle()
    assert (status.batches[4].state, status.version) == ("held", 2)
    assert status.versions[2].tiers[0].images == status.versions[1].tiers[0].images
    assert status.warnings[0].startswith("Batch 4 of hall is held")
    listed = (frozen.folders["hall"] / "review" / "batch-4.txt").read_text().splitlines()
    assert sorted(map(Path, listed)) == sorted(files)
    for file in files:
        file.unlink()
    status = frozen.settle()
    assert (status.batches[4].state, status.warnings, status.next_steps) == ("replaced", [], [])


def test_a_trained_client_follows_moves_edits_and_erasures_in_its_buffer(trained):
    moved, forgotten = trained.trained_files("hall")[:2]
    before = dict(buffered(trained, "hall"))
    pixels = np.asarray(Image.open(forgotten)).tobytes()
    assert files_with(pixels, trained.folders["hall"])
    trained.move(moved, "cat")
    assert "keep traces" in drod.forget(trained.folders["hall"], forgotten).done[1]
    assert not files_with(pixels, trained.folders["hall"])
    trained.switch_off("shed")
    trained.settle()
    drod.classes(trained.out, rename={"ant": "insect", "bee": "insect"}, retire="dog")
    trained.settle()
    trained.switch_on("shed")
    fleet.add(trained.server.path, "shed", tier=0)
    trained.drop("shed", ["elk"], 4)
    assert trained.settle().classes == ["cat", "elk", "insect"]
    names = {"ant": "insect", "bee": "insect", "cat": "cat"}
    expected = {key: names[name] for key, name in before.items() if name in names and key != forgotten.stem}
    assert buffered(trained, "hall") == sorted((expected | {moved.stem: "cat"}).items())
    assert {name for _, name in buffered(trained, "shed")} == {"cat", "elk", "insect"}


def test_a_trained_fleet_comes_right_after_a_restore_of_either_side(trained):
    copies = {None: trained.back_up(), "hall": trained.back_up("hall")}
    trained.policy["keep"] = 1
    trained.start()
    first = buffered(trained, "hall")
    trained.drop("hall", ["elk"], 6)
    trained.settle()
    trained.restore(copies[None])
    assert "elk" in trained.settle().classes
    assert len(buffered(trained, "hall")) == len(trained.trained_files("hall")) > len(first)
    trained.restore(copies["hall"], "hall")
    trained.drop("hall", ["fox"], 1)
    assert trained.settle().devices[0].learnt == 31
    assert set(first) < set(buffered(trained, "hall"))


def test_one_photo_harms_no_other(make_fleet, tmp_path):
    model = toy.encoder(8, 12)
    model.graph.node[-1].output[0] = "own"
    model.graph.node.extend(
        [
            helper.make_node("Flatten", ["x"], ["pixels"]),
            helper.make_node("ReduceMax", ["pixels"], ["brightest"], axes=[1]),
            helper.make_node("Div", ["own", "brightest"], ["y"]),
        ]
    )
    encoders = [toy.save(model, tmp_path / "blind.onnx")]
    made = make_fleet("frozen", {"model.encoders": encoders, "fleet.roster": {"hall": 0}})
    made.drop("hall", CLASSES, 5, [f"train/{name}" for name in CLASSES])
    made.drop("hall", CLASSES, 2, [f"test/{name}" for name in CLASSES])
    odd = made.drop("hall", ["ant"], 1, ["train"]) + made.put(
        "hall", np.zeros((1, 8, 8, 3), np.uint8), ["train/ant"]
    )
    odd.append(made.photos_of("hall") / "train/bee/line.png")
    Image.new("1", (2_000_000, 1)).save(odd[-1])
    status = made.settle()
    assert (status.classes, status.devices[0].learnt, status.devices[0].unusable) == (CLASSES, 28, 3)
    assert all(file.name in " ".join(made.notes["hall"].warnings) for file in odd)


def test_a_backup_that_holds_the_record_only_delays_the_client(frozen, monkeypatch):
    monkeypatch.setattr("drod._utils.database._SECONDS_BEFORE_WARNING", 0.01)
    frozen.switch_on("hall")
    frozen.settle()
    (path,) = (frozen.folders["hall"] / "watch").glob("*.sqlite")
    with closing(sqlite3.connect(path, check_same_thread=False)) as backup:
        backup.execute("BEGIN EXCLUSIVE")
        frozen.notes["hall"].warn = lambda text: threading.Thread(target=backup.rollback).start()
        frozen.drop("hall", CLASSES, 2)
        assert frozen.settle().version == 2


def test_folders_with_sums_or_features_are_private(frozen):
    folders = (frozen.out, frozen.folders["hall"] / "watch", cache_folder() / "features")
    assert not [folder for folder in folders if folder.stat().st_mode & 0o077]
