import json
import tomllib

import numpy as np
import pytest
import tiny
import tomli_w
from fleet.in_memory import MemoryFleet
from fleet.sites import ROSTER, write_classes
from months import FIRST, train, write_colours

import drod
from benchmarks.small_updates import Arrival, compare, load_pool
from drod.data import load_dataset
from drod.exchange.messages import RoundRequest
from drod.runs.held_out import read_held_out
from drod.settings.keys import digest
from drod.trained.checkpoint import read_checkpoint
from drod.trained.local.batches import topped_up


def write_noise(path, labels, seed=0, size=4):
    """Images with no test split, so that drod holds some out."""
    images = np.random.default_rng(seed).integers(0, 256, (len(labels), size, size, 3), dtype=np.uint8)
    np.savez(path, x_train=images, y_train=np.array(labels))
    return path


def buffered(run):
    return sum(len(client.labels) for client in read_checkpoint(run).clients)


@pytest.mark.parametrize(
    ("fresh", "held", "total"), [(0, 0, 0), (0, 5, 5), (2, 5, 5), (5, 5, 5), (2, 99, 32), (40, 99, 40)]
)
def test_few_new_images_are_topped_up_to_the_buffer_or_four_batches(fresh, held, total):
    new = held + np.arange(fresh)
    rows = topped_up(new, np.arange(held), 8, np.random.default_rng(0))
    assert len(rows) == len(set(rows)) == total
    assert rows[:fresh].tolist() == new.tolist()


@pytest.mark.parametrize("method", ["er", "er_ace", "derpp", "bic"])
def test_a_client_with_nothing_new_trains_and_no_image_is_buffered_twice(march, tmp_path, method):
    train(march, tmp_path / "first", {"continual.method": method, "continual.buffer_cap": 100})
    data = write_noise(tmp_path / "one.npz", ["grey"])
    drod.extend(tmp_path / "first", data=data, out=tmp_path / "second")
    record = json.loads((tmp_path / "second" / "rounds.jsonl").read_text())
    assert record["clients"] == 2
    assert record["loss"] < 100  # ER-ACE would give an old label among the new images no chance
    assert (buffered(tmp_path / "first"), buffered(tmp_path / "second")) == (24, 25)
    if method == "derpp":
        for old, new in zip(
            *(read_checkpoint(tmp_path / run).clients for run in ("first", "second")), strict=True
        ):
            assert new.logits[:12, :4].equal(old.logits)
            assert not new.logits[12:].isnan().any()


@pytest.mark.parametrize(
    ("at_first", "later", "sizes"),
    [
        ({}, {}, (24, 60)),
        ({}, {"continual.buffer_cap": 40}, (24, 40)),
        ({}, {"continual.buffer": 30}, (24, 30)),
        ({"continual.buffer": 24}, {}, (24, 24)),
    ],
)
def test_only_a_buffer_that_drod_chose_grows(march, april, tmp_path, at_first, later, sizes):
    small = {"model.width": 4, "train.rounds": 1, "fleet.budgets": [1], "runtime.kernels": "reference"}
    drod.run(data=march, out=tmp_path / "first", overrides=small | at_first)
    drod.extend(tmp_path / "first", data=april, out=tmp_path / "second", overrides=later)
    assert (buffered(tmp_path / "first"), buffered(tmp_path / "second")) == sizes


def test_the_cap_leaves_a_first_run_its_name():
    assert digest(drod.load_settings("demo", {"continual.buffer_cap": 9})) == digest(
        drod.load_settings("demo")
    )


def test_a_class_that_comes_one_photo_at_a_time_is_learnt_and_scored(march, tmp_path):
    train(march, tmp_path / "0", {"continual.buffer_cap": 100})
    held = []
    for day, seed in enumerate([10, 0, 12]):
        data = write_noise(tmp_path / f"{day}.npz", ["grey"], seed)
        results = drod.extend(tmp_path / str(day), data=data, out=tmp_path / str(day + 1))
        held.append(results.tiers[0].test_images[-1])
    # The first photo's hash would hold it out, as the last one's does, but its class needs it.
    assert (held, buffered(tmp_path / "3")) == ([0, 0, 1], 24 + 2)


def test_an_extension_that_the_first_release_began_keeps_its_held_out_images(march, tmp_path, monkeypatch):
    train(march, tmp_path / "first")
    data, out = write_noise(tmp_path / "new.npz", list("aabbcc")), tmp_path / "second"
    arguments = {"data": data, "out": out, "overrides": {"train.rounds": 2}}
    with monkeypatch.context() as release, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        release.setattr("drod.runs.simulator.load_dataset", lambda *given: load_dataset(*given[:3]))
        drod.extend(tmp_path / "first", display=tiny.Notes(stop_after=1), **arguments)
    config = tomllib.loads((out / "config.toml").read_text())
    del config["data"]["near_copies"], config["continual"]["buffer_cap"]
    (out / "config.toml").write_text(tomli_w.dumps(config))
    drod.extend(tmp_path / "first", **arguments)
    assert len(read_held_out(out).labels) == 16 + 3


def test_a_fleets_clients_top_up_grow_and_hold_out_as_simulated_ones_do(tmp_path):
    data = {
        name: write_classes(tmp_path / f"{name}.npz", ["a", "b"], seed) for seed, name in enumerate(ROSTER)
    }
    real = MemoryFleet(tmp_path, data, {"continual.buffer_cap": 300, "train.rounds": 2})
    real.run()
    for seed, (name, labels) in enumerate({"hall": "c", "porch": "d", "shed": "aabbcc"}.items()):
        real.switch_on(name, write_noise(tmp_path / f"new-{name}.npz", list(labels), seed, size=8))
    real.traffic.clear()
    results = real.run(out=tmp_path / "second", extend=real.out, margin=100)  # noise would not pass the gate
    examples = [
        reply.message.examples
        for name, request, reply in real.traffic
        if name == "hall" and isinstance(request.message, RoundRequest)
    ]
    assert examples == [10, 11]
    assert sum(results.tiers[1].test_images) <= 3 * 8 + 1
    assert results.extension.is_on_same_images


@pytest.mark.parametrize("method", ["er", "bic"])
def test_before_is_the_earlier_model_on_the_images_of_now(march, april, tmp_path, method):
    train(march, tmp_path / "first", {"continual.method": method, "train.rounds": 3})
    extension = drod.extend(tmp_path / "first", data=april, out=tmp_path / "second").extension
    old, added = (drod.evaluate(tmp_path / "first", data=data).tiers for data in (march, april))
    for tier, *parts in zip(extension.tiers, old, added, strict=True):
        assert (tier.old_images, tier.before) == (20, 5 * sum(sum(part.hits) for part in parts))


def test_only_a_worse_model_gets_a_warning(march, tmp_path, command):
    ample = {
        "train.rounds": 4,
        "train.epochs": 4,
        "train.lr": 0.02,
        "train.recalibrate": True,
        "model.width": 8,
    }
    alone = {"fleet.budgets": [1], "fleet.clients": [1], "data.tasks": 1, "continual.method": "finetune"}
    train(march, tmp_path / "first", ample | alone)
    honest = drod.extend(
        tmp_path / "first", data=write_colours(tmp_path / "good", FIRST, 1), out=tmp_path / "2"
    )
    assert not any("worse" in warning for warning in honest.warnings)

    wrong = write_colours(tmp_path / "bad", ["red"], seed=2, test=0)
    (wrong / "train" / "red").rename(wrong / "train" / "blue")
    status, output, errors = command("extend", tmp_path / "first", "--data", wrong, "--out", tmp_path / "3")
    assert status == 0
    assert "worse than the one that it extends" in " ".join(errors.split())
    assert "Before and now are on the same" in output


@pytest.mark.slow
def test_a_month_of_small_updates_ends_within_five_points_of_one_run(tmp_path):
    digits = load_pool("digits", 8)
    updated, whole = compare(digits, 30, Arrival.MONTH, {"seed": 0, "data.flip": False}, tmp_path)
    assert np.mean(whole) > 70
    assert np.mean(updated) > np.mean(whole) - 5
