"""Faults that must neither end a service nor hold it up, on the in-memory link."""

import errno
import shutil
import sys
from pathlib import Path

import pytest

import drod
from drod import fleet
from drod._utils.files import is_system_fault
from drod.exchange import messages
from drod.fleet import wire
from drod.fleet.processes import LoggedProcess
from drod.fleet.service.exporter import export_in_child
from drod.fleet.service.policy import Offer, UpdatePolicy, Work, next_work
from drod.fleet.service.record import Batch, ServiceRecord

CLASSES = ["ant", "bee", "cat", "dog"]


def device(status, name):
    return next(one for one in status.devices if one.name == name)


def test_a_device_that_missed_one_deadline_judges_the_next_update(frozen):
    frozen.policy["margin"] = 100
    frozen.start()
    frozen.slow = lambda name, message: 100 * (name == "porch" and isinstance(message, messages.SumsRequest))
    frozen.drop("hall", CLASSES, 2)
    assert device(frozen.settle(200), "porch").missed == 1
    frozen.slow = lambda name, message: 40 * (name == "porch" and isinstance(message, messages.Plan))
    frozen.drop("hall", CLASSES, 2)
    status = frozen.settle()
    held_out = sum(status.batches[number].held_out for number in range(1, 5))
    assert (device(status, "porch").missed, status.versions[3].gate[1].images) == (0, held_out)


def test_a_version_that_cannot_be_exported_is_refused(frozen, monkeypatch):
    def fail(*arguments):
        raise drod.DrodError("Its logits are off.")

    monkeypatch.setattr("drod.fleet.service.exporter.export_tier", fail)
    frozen.drop("hall", CLASSES, 2)
    status = frozen.settle()
    assert (status.version, status.batches[4].state) == (1, "set aside")
    assert status.batches[4].reason.endswith("Its logits are off.")


def test_a_batch_whose_training_diverges_is_set_aside(make_fleet):
    made = make_fleet("trained", {"train.lr": 1e9})
    made.drop("hall", CLASSES, 10)
    batch = made.settle().batches[1]
    assert batch.state == "set aside"
    assert batch.reason.endswith("is not finite, or has diverged.")


def test_a_new_device_whose_tier_cannot_be_exported_waits_for_the_next_version(make_fleet, monkeypatch):
    def fail(*arguments):
        raise drod.DrodError("Its logits are off.")

    made = make_fleet("frozen", {"fleet.roster": {"hall": 0}})
    made.drop("hall", CLASSES, 10)
    made.settle()
    with monkeypatch.context() as broken:
        broken.setattr("drod.fleet.service.exporter.export_tier", fail)
        made.folders["loft"] = fleet.add(made.server.path, "loft", tier=1)
        made.switch_on("loft")
        assert "loft cannot join. Its tier cannot be exported. Its logits are off." in made.settle().warnings
    made.drop("hall", CLASSES, 2)
    assert device(made.settle(), "loft").version == 2


@pytest.mark.parametrize(
    ("program", "is_of_the_machine"),
    [("os.kill(os.getpid(), 9)", True), ("sys.exit(1)", True), ("sys.exit(65)", False)],
)
def test_an_export_that_is_killed_is_no_fault_of_the_batch(program, is_of_the_machine, tmp_path, monkeypatch):
    def service(title, command, *rest):
        return LoggedProcess(title, [sys.executable, "-c", f"import os, sys; {program}"], *rest)

    monkeypatch.setattr("drod.fleet.service.exporter.LoggedProcess", service)
    with pytest.raises(drod.DrodError) as raised:
        export_in_child(tmp_path, tmp_path, [0])
    assert is_system_fault(raised.value) == is_of_the_machine


def test_sums_that_no_images_could_have_are_set_aside(frozen):
    def spoil(name, request, reply):
        ticket, message, arrays = wire.unpack(reply)
        if "fit/triangle" in arrays:
            arrays["fit/triangle"] = arrays["fit/triangle"].copy()
            arrays["fit/triangle"][1] = arrays["fit/counts"].sum()  # off the diagonal
        return wire.pack(ticket, message, arrays)

    frozen.tamper = spoil
    frozen.drop("hall", CLASSES, 20)
    status = frozen.settle()
    assert (status.version, status.batches[4].state) == (1, "set aside")
    assert "No head fits" in status.batches[4].reason


def test_a_refusal_that_is_not_unicode_is_shown_escaped(frozen):
    frozen.tamper = lambda name, request, reply: wire.pack(request.request_id, wire.Refusal(reason="\udce9"))
    frozen.reconnect("shed")
    assert frozen.settle().warnings == ["shed cannot join. \\udce9"]


def test_a_site_that_announces_photos_and_brings_none_does_not_make_the_server_spin(frozen):
    def announce(name, request, reply):
        ticket, message, arrays = wire.unpack(reply)
        if name == "shed" and isinstance(message, wire.Report):
            message = message.model_copy(update={"waiting": {"ant": 1}, "ready": (1,)})
        return wire.pack(ticket, message, arrays)

    frozen.tamper, start = announce, frozen.now()
    frozen.reconnect("shed")
    frozen.traffic.clear()
    while frozen.now() < start + 30:
        frozen.watching.step()
    asked = [request.message.orders.share for name, request, _ in frozen.traffic if name == "shed"]
    assert 1 <= len(list(filter(None, asked))) <= 2


def test_two_spellings_in_one_batch_are_one_class(frozen):
    frozen.drop("hall", ["ant", "ant", "elk", "elk"], 5, ["ant", "Ant", "elk", "ELK"])
    assert device(frozen.settle(), "hall").learnt == 80
    assert sorted(drod.read_results(frozen.version()).classes) == [*CLASSES, "elk"]
    fleet.remove(frozen.out, 4)
    assert frozen.settle().batches[4].state == "set aside"


def test_a_folder_that_never_comes_to_rest_delays_a_retry_by_the_longest_wait():
    name = "0123abcd-1"
    batch = Batch(site="hall", id=name, origin=name, tier=0, classes={"ant": 1}, held_out=0, state="to retry")
    record = ServiceRecord(id="0" * 8, learner="frozen", server="", batches={1: batch})
    offers = ({"hall": Offer(wire.Report(arriving=1, retries={name: 0}), waited)} for waited in (9, 10))
    works = [next_work(record, {"hall": 0}, offer, UpdatePolicy(max_wait=10)) for offer in offers]
    assert works == [None, Work(sites={"hall": 0}, retries=(1,))]


def test_a_folder_that_cannot_be_listed_shows_in_the_status(frozen):
    away = frozen.photos_of("shed").rename(frozen.root / "away")
    assert frozen.settle().warnings[0].startswith("shed cannot list its folder of photos")
    (empty := frozen.root / "photos" / "shed").mkdir()
    assert "Check that its disk is mounted" in frozen.settle().warnings[0]
    empty.rmdir()
    away.rename(frozen.root / "photos" / "shed")
    assert not frozen.settle().warnings


def test_a_restart_reads_again_what_could_not_be_read(frozen, monkeypatch):
    with monkeypatch.context() as denied:
        denied.setattr("drod.inbox.scanner.read_photo", lambda path, settings: None)
        frozen.drop("shed", ["ant"], 3)
        assert device(frozen.settle(), "shed").unusable == 3
    frozen.switch_on("shed")
    shed = device(frozen.settle(), "shed")
    assert (shed.unusable, shed.learnt) == (0, 63)


def test_learnt_photos_that_were_deleted_while_a_device_was_away_outlast_a_rollback(frozen):
    frozen.drop("shed", ["elk"], 10)
    frozen.settle()
    frozen.switch_off("shed")
    shutil.rmtree(frozen.photos_of("shed") / "elk")
    fleet.rollback(frozen.out)
    fleet.retry(frozen.out, 4)
    frozen.switch_on("shed")
    assert device(frozen.settle(), "shed").learnt == 70


def test_a_full_disk_in_an_update_stops_the_server_and_loses_nothing(frozen, monkeypatch):
    frozen.drop("hall", CLASSES, 2)
    replace, failed = Path.replace, set()

    def fail_once_for_each_name(partial, path):
        name = "copies" if path.parent.name == "copies" else path.name  # each try's batch has another id
        if partial.suffix == ".partial" and name not in failed and "activity" not in name:
            failed.add(name)
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(partial, path)

    monkeypatch.setattr(Path, "replace", fail_once_for_each_name)
    while not {"service.json", "results.json", "model.onnx"} <= failed:
        with pytest.raises(drod.DrodError, match="No space left"):
            frozen.start().settle()
    failed.update(path.name for path in frozen.root.rglob("*"))
    status = frozen.start().settle()
    assert (list(status.versions), device(status, "hall").learnt) == ([1, 2], 68)
    assert {one.version for one in status.devices} == {2}


def test_a_site_that_goes_away_in_its_update_and_stays_away_holds_nothing_up(frozen):
    frozen.policy["margin"] = 100
    frozen.start()

    def leave(name, message):
        if name == "hall" and isinstance(message, messages.SumsRequest):
            frozen.on_pause = lambda: "hall" in frozen.clients and frozen.switch_off("hall")
            return 10**5
        return 0

    frozen.slow = leave
    for site in ("hall", "porch"):
        frozen.drop(site, CLASSES, 2)
    status = frozen.settle(200)
    assert [status.batches[number].site for number in status.versions[2].batches] == ["porch"]
