"""Single runs with clients behind the in-memory link."""

import math
import shutil

import numpy as np
import pytest
import toy_encoders as toy
from fleet.in_memory import MemoryFleet
from fleet.sites import SETTINGS, Sites, largest_difference
from fleet.watched import Killed, kill
from privacy.recording import assert_nothing_shows

import drod
from drod.exchange import messages
from drod.fleet import wire
from drod.frozen.checkpoint import read_checkpoint
from drod.frozen.features import STEPS
from drod.frozen.records import batch_records
from drod.privacy.noise import noise_multiplier

pytestmark = pytest.mark.usefixtures("no_report")

NAMES = ["ant", "bee", "cat", "dog"]
ROSTER = {"a": 0, "b": 0, "c": 0, "d": 0, "e": 1, "f": 1, "g": 1}
SECURE = {"privacy.secure_aggregation": True}
NOISY = {"privacy.epsilon": 8, "privacy.classes": NAMES}
STAGES = [wire.Contribute, wire.ShareSecrets, wire.SendMasked, wire.Unmask]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    return {
        name: toy.write_npz(
            folder / f"{name}.npz", toy.photos(NAMES, 12, seed), toy.photos(NAMES, 4, 99 - seed)
        )
        for seed, name in enumerate(ROSTER)
    }


@pytest.fixture
def make(encoders, files, tmp_path):
    def frozen(name, overrides, without=()):
        own = {
            "model.encoders": encoders[1:],
            "data.image_size": 8,
            "runtime.cores": 1,
            "fleet.roster": ROSTER,
        }
        data = {site: file for site, file in files.items() if site not in without}
        return MemoryFleet(tmp_path / name, data, own | overrides, "frozen")

    return frozen


def test_a_frozen_fleet_gets_the_plain_model_and_scores_and_its_server_sees_only_masks(make):
    plain, secure = make("plain", {"data.tasks": 2}), make("secure", {"data.tasks": 2} | SECURE)
    theirs, ours = plain.run(), secure.run()
    toy.assert_same_model(plain.out, secure.out)
    for one, other in zip(ours.tiers, theirs.tiers, strict=True):
        assert (one.test_hits, one.class_il_matrix) == (other.test_hits, other.class_il_matrix)
        assert one.probabilities.hits_from == other.probabilities.hits_from
        assert one.probabilities.temperature == other.probabilities.temperature
        assert other.by_client
        assert not one.by_client
    assert_nothing_shows(secure.traffic, NAMES)
    with pytest.raises(AssertionError):
        assert_nothing_shows(plain.traffic, NAMES)


def test_a_trained_fleet_equals_the_simulator_and_its_server_sees_only_masks(patterns, tmp_path):
    sites = Sites(patterns, tmp_path)
    own = SECURE | {"fleet.roster": dict.fromkeys(SETTINGS["fleet.roster"], 1), "continual.method": "bic"}
    memory = MemoryFleet(tmp_path, sites.files, own)
    with pytest.raises(KeyboardInterrupt):
        memory.run(stop_after=1)
    for name, file in sites.files.items():
        memory.switch_on(name, file)
    results = memory.run()
    assert largest_difference(memory.out, sites.simulated(own)) == 0
    assert_nothing_shows(memory.traffic, results.classes)


@pytest.mark.parametrize("stage", STAGES)
def test_a_client_that_drops_out_leaves_the_total_of_the_others(make, stage):
    memory, plain = make("secure", SECURE), make("plain", {}, without="d")
    memory.once(stage, lambda _: memory.switch_off("d"), site="d")
    results = memory.run(deadline=5, needs_last_task=False)
    assert any("Client d missed" in warning for warning in results.warnings)
    assert not any("was not opened" in warning for warning in results.warnings)
    plain.run(deadline=5, needs_last_task=False)
    toy.assert_same_model(memory.out, plain.out)


def test_a_tier_that_is_too_small_without_a_counted_client_is_not_opened(make):
    memory = make("secure", SECURE)
    memory.once(wire.Unmask, lambda _: memory.switch_off("e"), site="e")
    results = memory.run(deadline=5, needs_last_task=False)
    assert any("tier 1 was not opened" in warning for warning in results.warnings)
    assert [total.images for total in read_checkpoint(memory.out).totals] == [4 * 4 * 12, 0]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("side", ["client", "server"])
def test_a_restart_at_any_stage_leaves_the_whole_total_and_opens_it_once(make, files, side, stage):
    memory, plain = make("secure", SECURE), make("plain", {})
    memory.once(stage, kill if side == "server" else lambda _: memory.switch_on("e", files["e"]), site="e")
    if side == "server":
        with pytest.raises(Killed):
            memory.run(quorum=1)
    memory.run(quorum=1)
    plain.run()
    toy.assert_same_model(memory.out, plain.out)
    assert_nothing_shows(memory.traffic, NAMES)


def test_no_total_is_opened_of_two_and_their_photos_come_with_the_next_task(make, files):
    memory, plain = make("secure", {"data.tasks": 2} | SECURE), make("plain", {"data.tasks": 2})
    memory.once(wire.SendMasked, lambda _: memory.switch_off("e"), site="e")
    with pytest.raises(KeyboardInterrupt):
        memory.run(stop_after=1)
    assert not read_checkpoint(memory.out).totals[1].images
    assert not any(
        isinstance(asked.message, wire.Unmask) for name, asked, _ in memory.traffic if name in "efg"
    )
    memory.switch_on("e", files["e"])
    assert any("tier 1 was not opened" in warning for warning in memory.run().warnings)
    plain.run()
    toy.assert_same_model(memory.out, plain.out)


def test_a_client_stops_rather_than_answer_in_the_clear_or_enter_a_total_twice(make):
    memory = make("secure", SECURE)
    memory.once(wire.Unmask, kill, site="e")
    with pytest.raises(Killed):
        memory.run()
    shutil.rmtree(memory.out / "checkpoint/totals")
    _, asked, _ = next(one for one in memory.traffic if isinstance(one[1].message, wire.Contribute))
    reply = wire.unpack(memory.clients["a"].answer(wire.pack("", asked.message.question)))
    assert "in the clear" in reply.message.reason
    assert not reply.arrays
    with pytest.raises(drod.DrodError, match="asks again for a total that was opened"):
        memory.run()


def standardised_noise(memory, variance):
    """Of the classes that have no photo, in units of what the guarantee needs for one block."""
    state = read_checkpoint(memory.out)
    rows = state.noisy[[name not in NAMES for name in state.history.classes]]
    return rows / (noise_multiplier(8, 1e-5) * STEPS * math.sqrt(variance))


@pytest.mark.parametrize(
    ("overrides", "drops", "variance"),
    [
        (SECURE, False, 4 / 3),
        (SECURE, True, 3 / 2),
        (SECURE | {"privacy.dropouts": 1}, True, 3 / 2),
        ({}, False, 4),
    ],
)
def test_the_noise_that_real_clients_add_is_all_there(make, encoders, toy_photos, overrides, drops, variance):
    """Nothing can seed it, so the bounds are six deviations wide. Three shares of four would be 0.87."""
    one_tier = {"model.encoders": encoders[2:], "fleet.roster": dict.fromkeys("abcd", 0)}
    listed = {"privacy.classes": NAMES + [f"z{n}" for n in range(400)]}
    memory = make("noisy", NOISY | overrides | one_tier | listed, without="efg")
    if drops:
        memory.once(wire.SendMasked, lambda _: memory.switch_off("d"), site="d")
    memory.run(data=toy_photos, deadline=5, needs_last_task=False)
    noise = standardised_noise(memory, variance)
    assert noise.std() == pytest.approx(1, abs=6 / math.sqrt(2 * noise.size))
    tries = sum(
        name == "a" and isinstance(asked.message, wire.Contribute) for name, asked, _ in memory.traffic
    )
    if overrides:
        assert tries == 1 + (drops and "privacy.dropouts" not in overrides)
        assert_nothing_shows(memory.traffic, classes=())


def test_noisy_sums_in_the_clear_get_their_noise_once(make, files, toy_photos, monkeypatch):
    memory = make("noisy", NOISY | {"data.tasks": 2})
    with pytest.raises(drod.DrodError, match="with --data"):
        memory.run()
    memory.once(messages.NoisySumsRequest, kill, site="a")
    with pytest.raises(Killed):
        memory.run(data=toy_photos)
    memory.switch_on("a", files["a"])
    monkeypatch.setattr("drod.frozen.noisy.with_noise", lambda values, scale: values)
    memory.once(messages.NoisySumsRequest, lambda _: memory.switch_off("a"), site="a")
    with pytest.raises(KeyboardInterrupt):
        memory.run(data=toy_photos, deadline=5, stop_after=1)
    memory.switch_on("a", files["a"])
    memory.run(data=toy_photos)
    replies = [reply for name, _, reply in memory.traffic if name == "a" and "sums" in reply.arrays]
    first, repeated, last = (reply.arrays["sums"] for reply in replies)
    np.testing.assert_equal(first, repeated)
    # The server missed it, so it comes with the next, whose own photos here have no noise.
    first_task = first.any(axis=1)
    assert first_task.sum() == 2
    np.testing.assert_equal(last[first_task], first[first_task])
    assert last[~first_task].any()
    assert not any(reply.message.examples for reply in replies)


@pytest.mark.parametrize("secure", [SECURE, {}])
def test_a_client_that_returns_in_mid_task_brings_the_task_that_it_missed(make, files, toy_photos, secure):
    memory = make("noisy", NOISY | secure | {"data.tasks": 3}, without="d")
    with pytest.raises(KeyboardInterrupt):
        memory.run(data=toy_photos, deadline=5, stop_after=1)
    memory.once(
        (wire.Contribute, messages.NoisySumsRequest), lambda _: memory.switch_on("d", files["d"]), site="a"
    )
    memory.run(data=toy_photos, deadline=5)
    records = batch_records(memory.folders["d"])
    assert sum(len(records[batch].keys) for batch in read_checkpoint(memory.out).accepted["d"]) == 48


def test_no_row_of_a_single_runs_total_is_of_one_or_two_photos(make, tmp_path):
    memory = make("secure", SECURE)
    memory.switch_on(
        "e",
        toy.write_npz(tmp_path / "e.npz", toy.photos([*NAMES * 3, "elk"], 2, 50), toy.photos(NAMES, 2, 51)),
    )
    for name in "fg":
        images, labels = toy.photos([*NAMES, "fox"], 2, ord(name))
        memory.switch_on(
            name, toy.write_npz(tmp_path / f"{name}.npz", (images, labels), toy.photos(NAMES, 2, 52))
        )
    assert any("under 3 new photos of elk" in warning for warning in memory.run().warnings)
    total = read_checkpoint(memory.out).totals[1]
    assert total.images == 24 + 2 * 10
    assert not {*total.fit.counts, *total.calibration.counts} & {1, 2}


@pytest.mark.parametrize("secure", [SECURE, {}], ids=["secure", "clear"])
def test_a_second_run_gives_no_photo_fresh_noise(make, files, toy_photos, tmp_path, secure):
    memory = make("noisy", NOISY | secure)
    memory.run(data=toy_photos)
    for name, file in files.items():
        memory.switch_on(name, file)
    if secure:
        with pytest.raises(drod.DrodError, match="with --extend on the server"):
            memory.run(out=tmp_path / "again", data=toy_photos)
        return
    with pytest.MonkeyPatch.context() as patch:  # whatever is new in the second run then shows
        patch.setattr("drod.frozen.noisy.with_noise", lambda values, scale: values)
        memory.run(out=tmp_path / "again", data=toy_photos)
    np.testing.assert_equal(*(read_checkpoint(out).noisy for out in (memory.out, tmp_path / "again")))
