"""What a fleet learns, with the real server and clients but no network."""

import json
import math
from itertools import cycle

import numpy as np
import pytest
import tiny
from fleet.in_memory import MemoryFleet
from fleet.sites import ROSTER, largest_difference, write_classes
from PIL import Image

import drod
from drod import fleet
from drod.exchange.messages import RoundRequest
from drod.fleet.wire import ClassList
from drod.methods.continual import CONTINUAL_METHODS
from drod.methods.schemes import SCHEMES
from drod.nn.tensors import under
from drod.runs import RUNS_FOLDER
from drod.trained.model import read_model
from drod.trained.state_store import StateStore

pytestmark = pytest.mark.usefixtures("no_report")

# A pooled task lists its images in another order than the simulator's, and has a test of its own.
METHODS = [name for name in sorted(CONTINUAL_METHODS.shipped) if name != "joint"]
PAIRS = [
    {"continual.method": method, "method.scheme": scheme}
    for method, scheme in zip(METHODS, cycle(sorted(SCHEMES.shipped)))
]
SCAFFOLD = {"method.client": "scaffold", "train.rounds": 2}


def buffer_of(folder, run):
    return StateStore(
        folder, json.loads((run / "checkpoint" / "fleet.json").read_text())["plan"]["run"]
    ).latest()


def test_the_pairs_cover_every_scheme():
    assert {pair["method.scheme"] for pair in PAIRS} == set(SCHEMES.shipped)


@pytest.mark.parametrize(
    "overrides",
    [*PAIRS, {"method.recipe": "plus"}, SCAFFOLD],
    ids=lambda overrides: "-".join(map(str, overrides.values())),
)
def test_clients_with_their_own_files_reach_the_simulators_weights_and_scores(sites, tmp_path, overrides):
    real = MemoryFleet(tmp_path, sites.files, overrides)
    results, simulated = real.run(), sites.simulated(overrides)
    assert largest_difference(real.out, simulated) == 0
    assert not [warning for warning in real.said.warnings if "lient" in warning]
    # Every client can run the smallest tier, so its counts add up to the whole test set.
    ours, theirs = results.tiers[-1], drod.read_results(simulated).tiers[-1]
    assert (ours.class_il_matrix, ours.task_il_matrix) == (theirs.class_il_matrix, theirs.task_il_matrix)
    assert (ours.test_images, ours.test_hits) == (theirs.test_images, theirs.test_hits)
    assert sum(results.tiers[0].test_images) == 20


def test_joint_training_pools_the_tasks_and_their_rounds(sites, tmp_path):
    real = MemoryFleet(tmp_path, sites.files, {"continual.method": "joint"})
    assert [len(task) for task in real.run().tasks] == [6]
    assert real.said.rounds == 2


def test_a_client_meets_only_its_slice_and_keeps_its_final_tier(sites, tmp_path):
    real = MemoryFleet(tmp_path, sites.files)
    results = real.run(data=sites.whole)
    assert results.fleet == drod.read_results(sites.simulated()).fleet
    assert not [request for _, request, _ in real.traffic if request.message.type == "score"]
    for name, request, reply in real.traffic:
        if isinstance(request.message, RoundRequest):
            for tensors in (request.arrays, reply.arrays):
                held = sum(weight.size for weight in under("weights", tensors).values())
                assert held == results.tiers[ROSTER[name]].params

    final, own = read_model(real.out).model.tier_model(1), read_model(real.folders["shed"]).model
    assert len(own.tiers) == 1
    assert tiny.same_tensors(own.tier_model(0).to_tensors(), final.to_tensors())
    Image.fromarray(np.load(sites.whole)["x_test"][0]).save(image := tmp_path / "one.png")
    assert drod.predict(real.folders["shed"], image) == drod.predict(real.out, image, tier=1)
    assert sum(drod.evaluate(real.folders["shed"]).images) == 20


def test_clients_agree_on_classes_by_name_and_an_extension_keeps_their_buffers(tmp_path):
    held = {"hall": ["cat", "dog"], "porch": ["Cat", "<b>eel</b>"], "shed": ["dog"]}
    data = {name: write_classes(tmp_path / f"{name}.npz", held[name], seed) for seed, name in enumerate(held)}
    real = MemoryFleet(tmp_path, data, {"continual.method": "derpp", "continual.buffer": 400})
    first = real.run()
    assert sorted(first.classes) == ["<b>eel</b>", "cat", "dog"]
    assert dict(zip(first.classes, first.tiers[1].test_images, strict=True)) == {
        "cat": 8,
        "dog": 8,
        "<b>eel</b>": 4,
    }
    before = buffer_of(real.folders["porch"], real.out)
    assert {first.classes[label] for label in before.labels} == {"cat", "<b>eel</b>"}

    fleet.revoke(real.server.path, "shed")
    real.switch_off("shed")
    real.folders["attic"] = fleet.add(real.server.path, "attic", tier=1)
    for seed, name in enumerate(("hall", "porch", "attic"), 10):
        real.switch_on(name, write_classes(tmp_path / f"new-{name}.npz", ["fox", "dog"], seed))
    second = real.run(out=tmp_path / "second", extend=real.out)
    assert second.classes == (*first.classes, "fox")
    assert set(second.tasks[2]) == {"dog", "fox"}
    assert second.tiers[1].class_il_matrix[:2] == first.tiers[1].class_il_matrix
    scored = dict(zip(second.classes, second.tiers[1].test_images, strict=True))
    assert scored == {"cat": 8, "dog": 4 + 12, "<b>eel</b>": 4, "fox": 12}
    after = buffer_of(real.folders["porch"], tmp_path / "second")
    assert after.images[:24].equal(before.images)
    assert after.logits.shape == (48, 4)
    assert read_model(real.folders["porch"]).classes == second.classes
    assert len(list((real.folders["porch"] / RUNS_FOLDER).iterdir())) == 2

    with pytest.raises(drod.DrodError, match="replay buffers are with its clients"):
        drod.extend(real.out, data=data["hall"], out=tmp_path / "third")


def test_a_servers_test_set_grows_with_an_extension(sites, tmp_path):
    real = MemoryFleet(tmp_path, sites.files, {"data.tasks": 1})
    real.run(data=sites.whole)
    later = write_classes(tmp_path / "later.npz", ["new"])
    for name in ROSTER:
        real.switch_on(name, later)
    results = real.run(out=tmp_path / "second", extend=real.out, data=later)
    assert results.tiers[0].test_images == (10,) * 6 + (4,)
    assert None not in results.tiers[0].class_il_matrix[-1]


def test_tasks_that_the_clients_data_names_are_joined_by_name(tmp_path):
    months = {"hall": {"2025-02": "ab", "2025-01": "a"}, "porch": {"2025-02": "ac"}}
    rng, data = np.random.default_rng(0), {}
    for name, tasks in months.items():
        rows = ["path,label,task"]
        for task, label, copy in ((t, label, n) for t in tasks for label in tasks[t] for n in range(5)):
            file = f"{name}-{task}-{label}{copy}.png"
            Image.fromarray(rng.integers(0, 256, (8, 8, 3), dtype=np.uint8)).save(tmp_path / file)
            rows.append(f"{file},{label},{task}")
        data[name] = tmp_path / f"{name}.csv"
        data[name].write_text("\n".join(rows))
    real = MemoryFleet(tmp_path, data | {"shed": write_classes(tmp_path / "shed.npz", ["a", "d"])})
    assert [set(task) for task in real.run().tasks] == [{"a"}, {"a", "b", "c", "d"}]
    trained = {
        (name, request.message.clock.task): reply.message.examples
        for name, request, reply in real.traffic
        if isinstance(request.message, RoundRequest)
    }
    assert (trained["porch", 0], trained["shed", 0], trained["shed", 1]) == (0, 12, 12)
    assert trained["porch", 1]


def test_limits_are_met_once_the_classes_are_known(sites, tmp_path):
    limits = {"fleet.limits": ["30k params", "10k params"], "data.tasks": 1}
    real = MemoryFleet(tmp_path, sites.files, limits)
    results = real.run()
    assert 10_000 < results.tiers[0].params <= 30_000
    assert real.run() == results


def test_a_tier_that_no_client_can_run_is_reported_as_unscored(sites, tmp_path, monkeypatch):
    monkeypatch.undo()  # the report must cope too
    real = MemoryFleet(tmp_path, {name: sites.files[name] for name in ("porch", "shed")})
    results = real.run(needs_last_task=False)
    assert results.fleet.class_il == results.tiers[1].class_il
    assert json.loads((real.out / "results.json").read_text())["tiers"][0]["class_il"] is None
    assert math.isnan(drod.read_results(real.out).tiers[0].class_il)
    assert "scores of tier 0 are missing" in (report := (real.out / "report.html").read_text())
    assert ">nan<" not in report


def test_a_client_tells_only_its_classes_and_a_hash(sites, tmp_path):
    real = MemoryFleet(tmp_path, sites.files, {"data.tasks": 1})
    real.run()
    assert set(ClassList.model_fields) == {"type", "classes", "tasks", "fingerprint"}
    sent = {name.partition("/")[0] for _, _, reply in real.traffic for name in reply.arrays}
    assert sent == {"weights", "statistics", "by_task", "by_class", "confusions"}


def test_the_results_count_the_rosters_clients_and_a_client_knows_its_tier(sites, tmp_path):
    real = MemoryFleet(tmp_path, sites.files, {"data.tasks": 1})
    assert real.run().config.fleet.clients == (1, 2)
    assert drod.load_settings(real.out / "config.toml").fleet.clients == (1, 2)

    Image.new("RGB", (8, 8), "orange").save(photo := tmp_path / "orange.png")
    shed = real.folders["shed"]
    assert [drod.evaluate(real.folders[name]).first_tier for name in ("hall", "shed")] == [0, 1]
    assert drod.predict(shed, photo, tier=1) == drod.predict(shed, photo, tier=0)
    with pytest.raises(drod.DrodError, match="only its own, 1"):
        drod.predict(shed, photo, tier=2)
