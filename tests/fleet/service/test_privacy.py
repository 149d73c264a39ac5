from collections import Counter

import numpy as np
import pytest
from fleet.watched import Killed, kill
from privacy.recording import assert_nothing_shows

import drod
from drod import fleet
from drod.exchange import messages
from drod.fleet import wire
from drod.fleet.server_app.totals import TotalFiles
from drod.fleet.service.metrics import status_metrics
from drod.fleet.service.tables import status_tables
from drod.frozen.checkpoint import read_checkpoint
from drod.frozen.features import STEPS

SITES = ["hall", "porch", "shed"]
NAMES = ["ant", "bee", "cat", "dog"]
SECURE = {"privacy.secure_aggregation": True, "fleet.roster": dict.fromkeys(SITES, 0)}
NOISY = {"privacy.epsilon": 8, "privacy.classes": NAMES}


def drop_everywhere(made, classes=NAMES, per_class=15, labels=None):
    return [file for site in SITES for file in made.drop(site, classes, per_class, labels)]


def photo_sums(made):
    """How often each site has sent a masked sum of its photos, since the last `settle` began."""
    masked = (one for one in made.traffic if isinstance(one[1].message, wire.SendMasked))
    return Counter(name for name, _, reply in masked if {"fit/counts", "sums"} & reply.arrays.keys())


@pytest.mark.parametrize("learner", ["frozen", "trained"])
def test_an_update_waits_for_enough_contributors_and_the_server_sees_no_site(make_fleet, learner):
    made = make_fleet(learner, SECURE)
    drop_everywhere(made)
    assert made.settle().version == 1
    assert_nothing_shows(made.traffic, NAMES)
    for site in SITES[:2]:
        made.drop(site, ["elk"], 12)
    status = made.settle()
    assert status.version == 1
    assert "waits for more contributors" in status.doing
    assert "the photos of hall, porch" in status.doing
    assert [row[-1] for row in status_tables(status)[0].rows] == ["yes", "yes", "no"]
    made.drop("shed", ["ant"], 1)
    assert "It needs 6 new or changed photos" in made.settle().notes[-1]
    made.drop("shed", ["ant"], 12)
    status = made.settle()
    assert_nothing_shows(made.traffic, [*NAMES, "elk"])
    assert status.versions[2].gate[0].images > 20
    assert not status.versions[2].tiers[0].by_site
    assert b"waiting_photos" not in status_metrics(status)


@pytest.fixture
def no_doubt(monkeypatch):
    """So that wrong labels reach the gate."""
    monkeypatch.setattr("drod.fleet.gate.doubt_labels", lambda *arguments: None)


@pytest.mark.usefixtures("no_doubt")
def test_a_refused_total_is_kept_and_no_photo_is_sent_again(make_fleet):
    made = make_fleet("frozen", SECURE)
    drop_everywhere(made)
    made.settle()
    drop_everywhere(made, per_class=40, labels=NAMES[::-1])
    status = made.settle()
    assert status.version == 1
    assert [status.batches[number].state for number in (4, 5, 6)] == ["set aside"] * 3
    drop_everywhere(made, ["elk", "ant"])
    assert made.settle().version == 3
    fleet.retry(made.out, 5, force=True)
    assert made.settle().versions[4].batches == [4, 5, 6]
    assert not photo_sums(made)
    made.assert_totals_are_one_runs()
    with pytest.raises(drod.DrodError, match="needs its site's own sums"):
        fleet.remove(made.out, 4)


def test_after_a_rollback_the_stored_totals_return_in_any_order(make_fleet):
    made = make_fleet("frozen", SECURE, keep=3)
    for classes in (NAMES, ["elk"], ["fox"]):
        drop_everywhere(made, classes)
        made.settle()
    fleet.rollback(made.out, 1)
    assert {device.version for device in made.settle().devices} == {1}
    for number in (7, 4):
        fleet.retry(made.out, number)
        made.settle()
        assert not photo_sums(made)
    assert read_checkpoint(made.version()).history.classes[4:] == ("fox", "elk")
    made.assert_totals_are_one_runs()
    assert len(list((made.out / "totals").iterdir())) == 2


@pytest.mark.parametrize("stage", [wire.SendMasked, wire.Unmask])
@pytest.mark.parametrize("side", ["server", "client"])
def test_an_update_that_is_cut_short_opens_each_photo_once(make_fleet, side, stage):
    made, gone = make_fleet("frozen", SECURE), []
    drop_everywhere(made)
    made.once(stage, kill if side == "server" else lambda name: (gone.append(name), made.switch_off(name)))
    if side == "server":
        with pytest.raises(Killed):
            made.settle()
        made.start()
    else:
        made.settle(200)
        made.switch_on(*gone)
    assert made.settle(200).version == 1
    assert bool(photo_sums(made)) == (stage is wire.SendMasked)
    assert sum(len(made.learnt(site)) for site in SITES) == 180
    made.assert_totals_are_one_runs()


def test_a_refused_trained_update_is_set_aside_whole_and_retried_with_enough_sites(make_fleet):
    made = make_fleet("trained", SECURE, margin=100)
    for _ in range(2):
        drop_everywhere(made, per_class=5)
        made.settle()
    fleet.rollback(made.out)
    fleet.retry(made.out, 4, 5)
    assert "waits for more contributors" in made.settle().doing
    made.drop("shed", NAMES, 3)
    assert made.settle().versions[3].batches == [4, 5, 7]


@pytest.mark.parametrize("secure", [SECURE, {}], ids=["secure", "clear"])
def test_under_differential_privacy_a_site_sends_only_noisy_sums_and_each_photo_once(
    make_fleet, toy_photos, secure
):
    made = make_fleet("frozen", NOISY | secure, start=False, margin=100)
    for site in SITES:
        made.switch_on(site)
    made.start(data=toy_photos)
    drop_everywhere(made, per_class=30)
    made.drop("hall", ["elk"], 3)
    made.once(wire.Unmask if secure else messages.NoisySumsRequest, kill)
    with pytest.raises(Killed):
        made.settle()
    first = made.traffic[-1]
    made.start(data=toy_photos)
    status = made.settle()
    assert status.versions[status.version].tiers[0].accuracy > 50
    assert "privacy.classes lacks" in " ".join(made.notes["hall"].warnings)
    if secure:
        assert_nothing_shows(made.traffic, NAMES)
    else:
        again = next(reply for name, _, reply in made.traffic if name == first[0] and reply.arrays)
        np.testing.assert_equal(*(np.sort(one.arrays["sums"], axis=0) for one in (first[2], again)))

    made.start(data=toy_photos, overrides={"privacy.classes": [*NAMES, "elk"]})
    drop_everywhere(made, ["ant"], 40)
    made.settle()
    sums, version = read_checkpoint(made.version()).noisy, fleet.status(made.out).version
    assert len(made.learnt("hall")) == 120 + 3 + 40
    fleet.rollback(made.out)
    fleet.retry(made.out, *fleet.status(made.out).versions[version].batches)
    assert made.settle().version > version
    np.testing.assert_equal(read_checkpoint(made.version()).noisy, sums)


@pytest.mark.usefixtures("no_doubt")
def test_a_site_that_leaves_does_not_switch_the_gate_off(make_fleet):
    made = make_fleet("frozen", SECURE)
    drop_everywhere(made)
    made.settle()
    drop_everywhere(made, per_class=40, labels=NAMES[::-1])
    made.once(wire.Unmask, lambda _: made.once(wire.Contribute, made.switch_off))
    status = made.settle(200)
    assert status.version == 1
    (gone,) = set(SITES) - made.clients.keys()
    assert f"wait for {gone}" in status.doing
    made.switch_on(gone)
    assert made.settle(200).versions[2].outcome == "refused"


@pytest.mark.usefixtures("no_doubt")
def test_a_new_site_cannot_stand_in_for_a_judge(make_fleet):
    made = make_fleet("frozen", SECURE)
    drop_everywhere(made)
    made.settle()
    made.switch_off("shed")
    made.folders["yard"] = fleet.add(made.server.path, "yard", tier=0)
    made.switch_on("yard")
    for site in ("hall", "porch", "yard"):
        made.drop(site, NAMES, 40, NAMES[::-1])
    status = made.settle()
    assert (status.version, len(status.versions)) == (1, 1)
    assert "Updates wait for shed" in status.doing
    made.switch_on("shed")
    assert made.settle().versions[2].outcome == "refused"


def rows_of_totals(made):
    """The photos in each row of the totals that the server has opened, counted as they come or go."""
    totals = (TotalFiles(path.parent).read(path.stem).total for path in (made.out / "totals").iterdir())
    return {
        count // STEPS**2
        for total in totals
        for part in ("fit", "aside")
        for count in total.arrays[f"{part}/counts"]
    }


def test_no_row_of_a_total_is_of_one_or_two_photos(make_fleet):
    made = make_fleet("frozen", SECURE)
    drop_everywhere(made)
    made.settle()
    for site, name in zip(SITES, NAMES, strict=False):
        made.drop(site, [name], 1)
    assert made.settle().version == 1
    for site, name in zip(SITES, ["elk", "fox", "gnu"], strict=True):
        made.drop(site, [name], 1)
        made.drop(site, NAMES[:2], 6)
    status = made.settle()
    assert (status.version, status.classes) == (2, NAMES)
    assert not rows_of_totals(made) & {1, 2}
    assert "so that a secure total hides them" in " ".join(made.notes["hall"].warnings)


def test_a_correction_and_an_erasure_wait_until_a_total_hides_them_and_class_edits_do_not(make_fleet):
    made = make_fleet("frozen", SECURE)
    drop_everywhere(made)
    made.settle()
    moved, forgotten = made.trained_files("hall")[:2]
    made.move(moved, "bee")
    assert "once a secure total hides them" in drod.forget(made.folders["hall"], forgotten).done[1]
    drod.classes(made.out, rename={"cat": "lynx"}, retire="dog")
    status = made.settle()
    assert (status.kept[0], status.classes) == (1, ["ant", "bee", "lynx"])
    assert any(note.startswith("hall has corrections and erasures that wait") for note in status.notes)
    drop_everywhere(made, NAMES[:2])
    status = made.settle()
    assert (status.kept, status.devices[0].erasure_waits) == ([status.version], False)
    made.assert_totals_are_one_runs()


def test_an_erasure_need_not_wait_and_says_what_that_reveals(make_fleet):
    made = make_fleet("frozen", SECURE)
    drop_everywhere(made)
    made.settle()
    made.move(made.trained_files("porch")[0], "dog")
    told = drod.forget(made.folders["hall"], made.trained_files("hall")[0], now=True)
    assert "the server learns their features" in " ".join(told.done)
    status = made.settle()
    assert (status.kept, status.notes[0][:21]) == ([2], "porch has corrections")
    made.assert_totals_are_one_runs()


@pytest.mark.parametrize("secure", [SECURE, {}], ids=["secure", "clear"])
def test_noisy_sums_wait_for_enough_photos_and_are_repeated_to_a_restored_or_new_server(
    make_fleet, toy_photos, secure
):
    made = make_fleet("frozen", NOISY | secure, start=False, margin=100, max_wait=0)
    for site in SITES:
        made.switch_on(site)
    made.start(data=toy_photos)
    files = drop_everywhere(made, per_class=3)
    status = made.settle()
    assert (status.version, "outweigh its noise" in status.doing) == (None, True)
    assert "no site tests its labels" in status.notes[0]
    drop_everywhere(made, per_class=6)
    made.settle()
    copy = made.back_up()
    drop_everywhere(made, per_class=10)
    assert made.settle().version == 2
    sums = sums_by_name(made)
    made.move(files[0], "dog")
    made.restore(copy)
    made.settle()
    np.testing.assert_equal(sums_by_name(made), sums)
    assert "were moved after they were sent with noise" in " ".join(made.notes["hall"].warnings)
    made.out = made.root / "another"
    made.start(data=toy_photos).settle()
    np.testing.assert_equal(sums_by_name(made), sums)


def sums_by_name(made):
    state = read_checkpoint(made.version())
    return dict(zip(state.history.classes, state.noisy, strict=True))
