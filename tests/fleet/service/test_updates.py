"""Photos in, versions out, on the in-memory link."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import toy_encoders as toy
from compatibility import stored
from fleet.watched import Killed, WatchedFleet, key_of

import drod
from drod import fleet
from drod.exchange import messages
from drod.fleet import wire
from drod.fleet.folders.reading import ServerFolder
from drod.fleet.service.record import ServiceFolder
from drod.trained.state_store import StateStore

SITES = ("hall", "porch", "shed")
CLASSES = ["ant", "bee", "cat", "dog"]
WRONG = ["bee", "cat", "dog", "ant"]

both = pytest.mark.parametrize("learner", ["frozen", "trained"])


def by_name(status):
    return {device.name: device for device in status.devices}


def states(status):
    return {number: batch.state for number, batch in status.batches.items()}


def assert_equals_one_run(made, sites=SITES):
    """The totals, to the last bit, and the heads."""
    index = len(list(made.root.glob("one-*")))
    data, config = (
        made.write_learnt(made.root / f"one-{index}", sites),
        drod.read_results(made.version()).config,
    )
    roster = {name: tier for name, tier in config.fleet.roster.items() if name in sites}
    overrides = {"fleet.roster": roster, "data.partition": "natural", "data.image_size": 8}
    toy.run(config.model.encoders, data, made.root / f"run-{index}", overrides)
    toy.assert_same_model(made.version(), made.root / f"run-{index}")


def buffer_of(made, name):
    record = ServiceFolder(made.out).read()
    return StateStore(made.folders[name], record.kept[record.in_service].runs[name]).latest()


def metadata_of(folder):
    return onnxruntime.InferenceSession(folder / "model.onnx").get_modelmeta().custom_metadata_map


def test_many_small_updates_equal_one_run_and_old_versions_are_pruned(make_fleet):
    made = make_fleet("frozen", keep=2, margin=100)
    assert made.settle().version is None  # every folder is empty
    count = len(made.drop("porch", ["ant"], 1))
    assert made.settle().version == 1
    for day in range(5):
        for name in SITES[day % 2 :]:
            files = made.drop(name, ["ant", "bee", "cat", "dog", "elk", "fox"][day : day + 2], 7)
            count += len(files)
            shutil.copy(files[0], files[0].with_name("copy.png"))
        status = made.settle()
        shutil.rmtree(made.photos_of("shed") / files[0].parent.name)
    assert (status.version, status.kept) == (6, [5, 6])
    assert made.settle().version == 6  # a day with nothing new
    assert sum(device.learnt for device in status.devices) == count
    assert_equals_one_run(made)
    assert sorted(path.name for path in (made.out / "versions").iterdir()) == ["5", "6"]
    assert all(len(list((made.folders[name] / "runs").iterdir())) == 2 for name in SITES)
    assert len(drod.read_results(made.version()).tasks) == 2


def test_each_device_has_the_file_that_export_writes_and_gets_its_encoders_once(frozen, tmp_path):
    frozen.drop("shed", ["elk"], 10)
    assert {device.version for device in frozen.settle().devices} == {2}
    assert not any(isinstance(request.message, wire.File) for _, request, _ in frozen.traffic)
    images = toy.photos(CLASSES, 2)[0].transpose(0, 3, 1, 2).astype(np.float32) / 255
    for name, tier in (("hall", 0), ("shed", 1)):
        drod.export(frozen.version(), out=tmp_path / f"{name}.onnx", tier=tier)
        paths = frozen.folders[name] / "model.onnx", tmp_path / f"{name}.onnx"
        ours, theirs = (onnxruntime.InferenceSession(path).run(None, {"images": images}) for path in paths)
        np.testing.assert_equal(ours, theirs)
        metadata = metadata_of(frozen.folders[name])
        assert (metadata["version"], json.loads(metadata["classes"])[-1]) == ("2", "elk")
        sent = next(r.arrays for n, r, _ in frozen.traffic if n == name and r.message.type == "final model")
        assert sent["onnx/literal"].nbytes < paths[0].stat().st_size / 2

    (frozen.folders["shed"] / "model.onnx").unlink()
    frozen.settle()
    assert metadata_of(frozen.folders["shed"])["version"] == "2"
    assert (
        drod.predict(frozen.folders["shed"], [frozen.drop("shed", ["elk"], 1, noise=9)[0]])[0].label == "elk"
    )


def test_an_update_waits_for_enough_photos_or_enough_time(make_fleet):
    made = make_fleet("frozen", min_photos=20, max_wait=500)
    made.drop("hall", CLASSES, 3)
    status = made.settle()
    assert (status.version, by_name(status)["hall"].waiting) == (None, 12)
    made.drop("shed", CLASSES, 2)
    assert made.settle().version == 1
    made.drop("shed", ["ant"], 5)
    assert made.settle(400).version == 1
    assert made.settle(200).version == 2


def test_files_that_are_half_copied_or_have_no_one_class_wait(frozen):
    whole, twice, loose = frozen.drop("hall", ["bee"], 3)
    content = whole.read_bytes()
    whole.write_bytes(content[:100])
    shutil.copy(twice, frozen.photos_of("hall") / "ant")
    loose = loose.rename(frozen.photos_of("hall") / loose.name)
    status = frozen.settle()
    assert (status.version, by_name(status)["hall"].unusable) == (1, 3)
    assert all(
        any(one.name in said for said in frozen.notes["hall"].warnings) for one in (whole, twice, loose)
    )

    whole.write_bytes(content)
    (frozen.photos_of("hall") / "ant" / twice.name).unlink()
    loose.rename(twice.with_name(loose.name))
    hall = by_name(frozen.settle())["hall"]
    assert (hall.learnt, hall.unusable) == (63, 0)


def test_a_file_that_keeps_changing_is_not_read(frozen):
    file, *_ = frozen.drop("hall", ["ant"], 1)
    content = file.read_bytes()
    frozen.on_pause = lambda: file.write_bytes(content + bytes(int(frozen.now())))
    assert by_name(frozen.settle())["hall"].learnt == 60
    frozen.on_pause = lambda: None
    assert by_name(frozen.settle())["hall"].learnt == 61


def test_folders_for_training_and_testing_decide_what_is_held_out(make_fleet):
    made = make_fleet("frozen")
    made.drop("hall", CLASSES, 10, [f"train/{name}" for name in CLASSES])
    made.drop("hall", CLASSES, 2, [f"test/{name.upper()}" for name in CLASSES])
    status = made.settle()
    assert (status.batches[1].classes, status.batches[1].held_out) == (dict.fromkeys(CLASSES, 10), 8)
    assert status.versions[1].tiers[0].images == 8
    made.drop("hall", ["ant"], 2, ["test/ant"])
    status = made.settle()
    assert (status.version, by_name(status)["hall"].learnt) == (1, 50)


@both
def test_a_bad_batch_is_set_aside_and_holds_up_no_good_photos(make_fleet, learner, monkeypatch):
    made = make_fleet(learner, {"train.rounds": 4} if learner == "trained" else {})
    for name in SITES:
        made.drop(name, CLASSES, 20)
    made.settle()
    made.drop("hall", CLASSES, 100, WRONG)
    made.drop("shed", CLASSES, 5)
    monkeypatch.setattr(
        "drod.fleet.gate.doubt_labels", lambda *arguments: None
    )  # so that the gate must see it
    status = made.settle()
    assert [one.outcome for one in status.versions.values()] == ["accepted", "refused", "refused", "accepted"]
    assert (states(status)[4], states(status)[5]) == ("set aside", "learnt")
    assert "fell from" in status.batches[4].reason

    made.drop("hall", CLASSES, 5)
    status = made.settle()
    assert (status.version, by_name(status)["hall"].learnt, by_name(status)["hall"].set_aside) == (
        5,
        100,
        400,
    )
    assert {device.version for device in status.devices} == {5}
    if learner == "frozen":
        assert_equals_one_run(made)
    else:
        assert buffer_of(made, "hall").offers == sum(not held for *_, held in made.learnt("hall"))


def test_moved_and_deleted_photos_count_as_corrected(frozen):
    files = frozen.drop("hall", CLASSES, 100, WRONG)
    assert states(frozen.settle())[4] == "held"
    for file in files[:10]:
        file.rename(frozen.photos_of("hall") / "ant" / file.name)
    hall = by_name(frozen.settle())["hall"]
    assert (hall.learnt, hall.set_aside) == (70, 390)

    fleet.retry(frozen.out, 4)
    assert states(frozen.settle())[4] == "set aside"
    for file in files[12:]:
        file.unlink()
    fleet.retry(frozen.out, 4)
    status = frozen.settle()
    assert (status.batches[4].state, status.batches[4].photos) == ("learnt", 2)
    assert_equals_one_run(frozen)


def test_a_discarded_batch_stays_out_and_a_forced_one_goes_in(frozen):
    frozen.drop("hall", CLASSES, 100, WRONG)
    frozen.settle()
    fleet.discard(frozen.out, 4)
    frozen.switch_on("hall")
    status = frozen.settle()
    assert (status.version, len(status.versions), by_name(status)["hall"].waiting) == (1, 1, 0)
    with pytest.raises(drod.DrodError, match="Batch 4 is not set aside"):
        fleet.retry(frozen.out, 4)

    frozen.drop("hall", CLASSES, 100, WRONG)
    frozen.settle()
    fleet.retry(frozen.out, 5, force=True)
    status = frozen.settle()
    assert "forced" in status.versions[status.version].reason


@both
def test_a_rollback_restores_every_device_and_learning_goes_on_from_there(make_fleet, learner):
    made = make_fleet(learner, margin=100)
    for name in SITES:
        made.drop(name, CLASSES, 8)
    made.settle()
    first = {name: (made.folders[name] / "model.onnx").read_bytes() for name in SITES}
    before = buffer_of(made, "hall") if learner == "trained" else None
    for label in ("elk", "fox"):
        made.drop("hall", [label], 10)
        made.settle()
    shutil.rmtree(made.photos_of("hall") / "elk")
    made.settle()

    made.switch_off("shed")
    made.close()
    assert fleet.rollback(made.server.path, 1) == 1  # with no server running
    for name in SITES:
        made.switch_on(name)
    status = made.start().settle()
    assert first == {name: (made.folders[name] / "model.onnx").read_bytes() for name in SITES}
    assert [batch.reason for batch in status.batches.values()][3:] == ["Rolled back to version 1."] * 2

    fleet.retry(made.out, 4)  # its files are gone
    status = made.settle()
    assert (status.version, status.versions[4].parent, by_name(status)["hall"].learnt) == (4, 1, 42)
    assert sorted(drod.read_results(made.version()).classes) == [*CLASSES, "elk"]
    if learner == "frozen":
        assert_equals_one_run(made)
    else:
        assert buffer_of(made, "hall").offers == before.offers + status.batches[4].classes["elk"]


def test_a_rollback_in_mid_update_wins(frozen):
    frozen.drop("hall", ["elk"], 10)
    frozen.settle()
    frozen.drop("shed", ["fox"], 10)

    def roll_back(name, request, reply):
        if isinstance(request.message, messages.GateRequest) and fleet.status(frozen.out).version == 2:
            fleet.rollback(frozen.out)
        return reply

    frozen.tamper = roll_back
    status = frozen.settle()
    assert (status.version, status.versions[3].parent, states(status)[4]) == (3, 1, "set aside")
    assert_equals_one_run(frozen)


def test_a_batch_or_a_whole_site_is_taken_out_exactly(frozen):
    frozen.drop("porch", CLASSES, 5)
    frozen.settle()
    frozen.drop("hall", CLASSES, 5)
    frozen.settle()
    shutil.rmtree(frozen.photos_of("porch"))
    fleet.remove(frozen.out, 4)
    status = frozen.settle()
    assert (status.kept, states(status)[4]) == ([1, 4], "set aside")
    assert_equals_one_run(frozen)

    fleet.revoke(frozen.server.path, "shed")
    assert fleet.remove(frozen.out, sites=["shed"]) == [3]
    assert frozen.settle().kept == [5]
    assert_equals_one_run(frozen, ["hall", "porch"])


def test_what_cannot_be_taken_out_is_refused(frozen):
    for name in ("porch", "shed"):
        fleet.revoke(frozen.server.path, name)
    with pytest.raises(drod.DrodError, match="needs the revoked porch"):
        fleet.remove(frozen.out, sites=["shed"])
    with pytest.raises(drod.DrodError, match="no photos"):
        fleet.remove(frozen.out, 1, 2, 3)
    with pytest.raises(drod.DrodError, match="Did you mean hall"):
        fleet.remove(frozen.out, sites=["hal"])
    with pytest.raises(drod.DrodError, match="No earlier version"):
        fleet.rollback(frozen.out)
    assert set(states(frozen.settle()).values()) == {"learnt"}


@both
def test_devices_come_and_go(make_fleet, learner):
    made = make_fleet(learner, keep=1, margin=100)
    for name in SITES:
        made.drop(name, CLASSES, 6)
    made.settle()
    made.switch_off("shed")
    made.drop("shed", ["elk"], 8)
    made.folders["yard"] = fleet.add(made.server.path, "yard", tier=0)
    for name in ("hall", "porch"):
        made.drop(name, CLASSES, 3)
        status = made.settle()
    shed, yard = by_name(status)["shed"], by_name(status)["yard"]
    assert (status.version, shed.version, shed.is_connected, yard.last_contact) == (3, 1, False, None)

    fleet.revoke(made.server.path, "porch")
    made.drop("yard", ["fox"], 8)
    for name in ("shed", "yard"):
        made.switch_on(name)
    status = made.settle()
    assert {one.name: one.learnt for one in status.devices} == {"hall": 36, "shed": 32, "yard": 8}
    assert {one.version for one in status.devices} == {status.version}
    if learner == "trained":
        assert buffer_of(made, "shed").offers == sum(not held for *_, held in made.learnt("shed"))


def test_no_update_starts_below_the_quorum_or_passes_without_its_judges(frozen):
    frozen.switch_off("porch")
    frozen.switch_off("shed")
    frozen.drop("hall", ["ant"], 5)
    status = frozen.settle()
    assert (status.version, status.doing) == (1, "Waiting for porch, shed, to make up the quorum.")
    frozen.switch_on("shed")
    assert frozen.settle().doing.startswith("Updates wait for porch, without whose images the gate cannot")
    frozen.switch_on("porch")
    assert frozen.settle().version == 2


def test_an_update_waits_for_the_only_judge_of_a_class(make_fleet):
    made = make_fleet("frozen", {"fleet.roster": dict.fromkeys(SITES, 1)})
    made.drop("hall", CLASSES, 50)
    made.drop("shed", ["elk"], 50)
    made.settle()
    made.switch_off("shed")
    made.drop("porch", ["elk"], 200, ["moose"])
    status = made.settle()
    assert (status.version, status.doing.startswith("Updates wait for shed")) == (1, True)
    made.switch_on("shed")
    status = made.settle()
    assert (status.version, status.batches[3].state) == (1, "set aside")


def test_a_class_whose_only_holder_keeps_missing_deadlines_is_named(frozen):
    frozen.policy["margin"] = 100
    frozen.start()
    frozen.slow = lambda name, message: 100 * (name == "shed" and isinstance(message, messages.SumsRequest))
    frozen.drop("shed", ["ant", "elk"], 5)
    frozen.drop("hall", ["fox"], 5)
    status = frozen.settle(300)
    assert (by_name(status)["hall"].learnt, by_name(status)["shed"].waiting) == (65, 10)
    (warning,) = status.warnings
    assert warning.startswith("shed has missed")
    assert "only holder of elk." in warning

    frozen.slow = lambda name, message: 0
    assert not frozen.settle(400).warnings
    assert_equals_one_run(frozen)


@pytest.mark.parametrize("side", ["server", "client"])
@both
def test_a_kill_after_any_message_loses_no_photo_and_counts_none_twice(make_fleet, learner, side):
    made = make_fleet(learner, {"train.rounds": 1} if learner == "trained" else {}, margin=100)
    made.drop("hall", CLASSES, 5)
    made.settle()
    kinds, dropped = list(dict.fromkeys(request.message.type for _, request, _ in made.traffic)), 20
    for kind in [*(kind for kind in kinds if kind != "file"), "gate"]:
        dropped += len(made.drop("hall", CLASSES[:2], 3))

        def kill(name, request, reply, kind=kind):
            message = request.message
            if name != "hall" or message.type != kind or (kind == "handshake" and not message.orders.share):
                return reply
            made.tamper = lambda name, request, reply: reply
            if side == "server":
                raise Killed
            made.on_pause = restart
            return reply

        def restart():
            made.on_pause = lambda: None
            made.switch_on("hall")

        made.tamper, made.slow = kill, lambda name, message: 1
        if side == "server":
            with pytest.raises(Killed):
                made.settle()
            made.start()
        status = made.settle()
        assert made.tamper is not kill
        assert (by_name(status)["hall"].learnt, by_name(status)["hall"].version) == (dropped, status.version)
    assert len({key for key, *_ in made.learnt("hall")}) == len(made.learnt("hall")) == dropped
    if learner == "frozen":
        assert_equals_one_run(made, ["hall"])
    else:
        assert buffer_of(made, "hall").offers == sum(not held for *_, held in made.learnt("hall"))


def test_a_test_set_on_the_server_judges_in_the_clients_place(make_fleet, toy_photos):
    made = make_fleet("frozen")
    made.start(data=toy_photos)
    for classes, labels, count in ((CLASSES, None, 15), (["elk"], None, 15), (CLASSES, WRONG, 60)):
        made.drop("hall", classes, count, labels)
        made.settle()
    fleet.retry(made.out, 3)  # it is held
    status = made.settle()
    assert [(one.outcome, one.tiers[0].images) for one in status.versions.values()] == [
        ("accepted", 120),
        ("accepted", 150),
        ("refused", 150),
    ]
    assert status.versions[2].gate[0].images == 120


@both
def test_a_service_goes_on_from_a_single_run(make_fleet, learner):
    made = make_fleet(learner, {"data.tasks": 2}, start=False, margin=100)
    for name in SITES:
        made.drop(name, CLASSES, 10)
        super(type(made), made).switch_on(name, made.photos_of(name))
    results = made.run(out=made.root / "march")
    if learner == "trained":  # it keeps no record of the photos that it trained on
        shutil.rmtree(made.root / "photos")
    for name in SITES:
        made.switch_on(name)
    status = made.start(extend=made.root / "march").settle()
    assert {(device.version, device.waiting) for device in status.devices} == {(1, 0)}

    made.drop("shed", ["elk"], 10)
    status = made.start(extend=made.root / "march").settle()
    assert [one.images for one in status.versions[2].gate] == [sum(one.test_images) for one in results.tiers]
    if learner == "frozen":
        assert sum(toy.totals(made.version())[f"1/{part}/counts"][-1] for part in ("fit", "aside")) > 0
        assert by_name(status)["shed"].learnt == 50
        moved, forgotten = made.trained_files("shed")[:2]
        made.move(moved, "dog")
        drod.forget(made.folders["shed"], forgotten)
        made.settle()
        made.assert_totals_are_one_runs()
    else:
        trained = sum(status.batches[1].classes.values()) + 40 - results.tiers[1].by_client["shed"].images
        assert buffer_of(made, "shed").offers == trained


def test_limits_fix_the_shapes_at_the_first_version(make_fleet):
    made = make_fleet("trained", {"fleet.limits": ["1 MB", "25 kB"], "train.rounds": 1}, margin=100)
    for classes in (["ant"], CLASSES):
        made.drop("hall", classes, 3)
        status = made.settle()
    first, second = (drod.read_results(made.version(number)).tiers[1] for number in (1, 2))
    assert (first.hidden, {device.version for device in status.devices}) == (second.hidden, {2})


def test_a_released_fleets_run_and_folders_go_on_under_watch(tmp_path, monkeypatch, no_report, no_export):
    monkeypatch.chdir(tmp_path)
    stored.unpack("fleets")
    stored.give_keys(Path("finished"))
    with closing(WatchedFleet(tmp_path, {}, "demo", margin=100)) as made:
        made.server = ServerFolder.find(tmp_path / "finished")
        made.folders = {name: tmp_path / "finished" / "clients" / name for name in stored.ROSTER}
        for name in made.folders:
            made.switch_on(name)
        made.drop("shed", ["elk"], 6)
        status = made.start(extend=made.server.path / "run").settle()
        assert ({device.version for device in status.devices}, status.versions[2].classes) == ({2}, 5)
        assert [verdict.images for verdict in status.versions[2].gate] == [16, 32]
        assert buffer_of(made, "shed").offers > status.batches[1].classes["elk"]


def test_a_stored_service_goes_on(tmp_path, monkeypatch, no_report):
    """The sample has version 1, and a batch that a rollback set aside, whose files had been deleted."""
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(Path(__file__).parents[1] / "samples" / "service.zip")
    settings = {"model.encoders": ["encoder.onnx"], "data.image_size": 8, "fleet.roster": {"hall": 0}}
    with closing(WatchedFleet(tmp_path, settings | {"data.resize": "crop"}, "frozen")) as made:
        shutil.copytree("client", made.folders["hall"], dirs_exist_ok=True)
        shutil.copy("watch.json", made.server.path)
        status = fleet.status(made.server.path)
        assert (status.version, status.devices[0].version, status.devices[0].set_aside) == (1, 1, 10)
        fleet.retry(made.out, 2)
        made.switch_on("hall")
        status = made.start().settle()
        assert (status.version, status.devices[0].learnt) == (3, 30)
        assert json.loads(metadata_of(made.folders["hall"])["classes"])[-1] == "cat"


def test_near_copies_stay_on_one_side_of_the_hold_out(make_fleet):
    made = make_fleet("frozen", {"data.image_size": 32}, margin=100)
    rng = np.random.default_rng(0)
    scenes = rng.integers(30, 220, (40, 16, 16, 3)).repeat(2, axis=1).repeat(2, axis=2)
    shots = (scenes + rng.integers(-3, 4, (3, *scenes.shape))).astype(np.uint8)
    for drop in (np.concatenate(shots[:2]), shots[2]):
        made.put("hall", drop, ["ant", "bee"] * (len(drop) // 2))
        made.settle()
    is_held_out = {key: held for key, _, held in made.learnt("hall")}
    sides = np.array([[is_held_out[key_of(image)] for image in shot] for shot in shots])
    assert (sides == sides[0]).all()
    assert 0 < sides.mean() < 1 / 3


def test_both_sides_must_watch(make_fleet):
    made = make_fleet("frozen")
    made.drop("shed", CLASSES, 5)
    super(type(made), made).switch_on("shed", made.photos_of("shed"))
    assert "Only the server has --watch" in made.settle().warnings[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.tasks": 3}, "each update is one task"),
        ({"data.validation": 0.1}, "data.validation"),
        ({"data.image_size": 4}, "cannot change data.image_size"),
    ],
)
def test_settings_that_cannot_work_stop_the_server_and_not_a_batch(frozen, overrides, message):
    with pytest.raises(drod.DrodError, match=message):
        frozen.start(overrides=overrides)
