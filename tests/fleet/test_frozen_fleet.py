import numpy as np
import pytest
import tiny
import toy_encoders as toy
from fleet.in_memory import MemoryFleet, StillWaiting

import drod
from drod import fleet
from drod.data import load_dataset, make_scenario
from drod.exchange.messages import GateRequest, SumsRequest
from drod.fleet.wire import File, pack, unpack

pytestmark = pytest.mark.usefixtures("no_report")

ROSTER = {"hall": 0, "porch": 1, "shed": 2}


@pytest.fixture(scope="module")
def settings(encoders):
    own = {"model.encoders": encoders, "data.image_size": 8, "data.tasks": 3, "runtime.cores": 1}
    return own | {"fleet.roster": ROSTER}


@pytest.fixture(scope="module")
def dealt(settings, toy_photos, tmp_path_factory):
    """The simulator's run, and a file for each client with the images that it had there."""
    folder, files = tmp_path_factory.mktemp("dealt"), {}
    config = drod.run("frozen", data=toy_photos, out=folder / "run", overrides=settings).config
    scenario = make_scenario(load_dataset(config.data, drod.Display()), config)
    names = np.array(scenario.classes)
    for client, name in enumerate(ROSTER):
        rows = np.concatenate([task[client] for task in scenario.shards])
        train = scenario.images[rows], names[scenario.labels[rows]]
        test = scenario.scored_images[client::3], names[scenario.scored_labels[client::3]]
        files[name] = toy.write_npz(folder / f"{name}.npz", train, test)
    return folder / "run", files


@pytest.fixture
def memory(settings, dealt, tmp_path):
    return MemoryFleet(tmp_path, dealt[1], settings, preset="frozen")


def files_sent(memory):
    return sorted(name for name, request, _ in memory.traffic if isinstance(request.message, File))


def test_it_equals_the_simulator_and_each_client_keeps_its_tier(memory, dealt, tmp_path):
    results = memory.run()
    toy.assert_same_model(memory.out, dealt[0])
    assert files_sent(memory) == ["hall"] * 3 + ["porch"] * 2 + ["shed"]
    assert [list(tier.by_client) for tier in results.tiers] == [list(ROSTER)[:count] for count in (1, 2, 3)]
    simulated = drod.read_results(dealt[0]).tiers[2]
    assert (results.tiers[2].test_hits, results.tiers[2].confusions) == (
        simulated.test_hits,
        simulated.confusions,
    )
    for name, tier in ROSTER.items():
        own = drod.export(memory.folders[name], out=tmp_path / f"{name}.onnx")
        assert own.accuracy == pytest.approx(100 * results.tiers[tier].by_client[name].hits / 60)


def test_a_repeated_task_and_an_extension_with_old_photos_count_nothing_twice(memory, dealt, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        memory.run(stop_after=2)
    for name, source in dealt[1].items():
        memory.switch_on(name, source)
    memory.run()
    toy.assert_same_model(memory.out, dealt[0])

    for name, source in dealt[1].items():
        memory.switch_on(name, source)
    memory.run(out=tmp_path / "again", extend=memory.out)
    toy.assert_same_model(tmp_path / "again", dealt[0])
    assert len(files_sent(memory)) == 6


def relabelled(source, path, labels):
    """A copy of a client's file, with `labels` in place of its training images' own."""
    arrays = dict(np.load(source))
    np.savez(path, **arrays | {"y_train": labels(arrays["y_train"].copy())})
    return path


def test_an_extension_corrects_moved_photos_and_a_worse_one_reaches_no_client(
    memory, dealt, settings, tmp_path
):
    memory.run()

    def extend(name, labels, **options):
        files = {
            site: relabelled(file, tmp_path / f"{name}-{site}.npz", labels) for site, file in dealt[1].items()
        }
        for site, file in files.items():
            memory.switch_on(site, file)
        memory.run(out=tmp_path / name, extend=memory.out, **options)
        return files

    files = extend("few", lambda labels: np.concatenate([labels[-2:], labels[2:]]))
    anew = MemoryFleet(tmp_path / "anew", files, settings, preset="frozen")
    anew.run()
    toy.assert_same_model(tmp_path / "few", anew.out)
    model = (memory.folders["hall"] / "model.safetensors").read_bytes()
    with pytest.raises(drod.DrodError, match=r"(?s)No client gets this model.*--margin 100"):
        extend("wrong", lambda labels: labels[::-1])
    assert (memory.folders["hall"] / "model.safetensors").read_bytes() == model
    extend("wrong", lambda labels: labels[::-1], margin=100)
    assert (memory.folders["hall"] / "model.safetensors").read_bytes() != model


def test_an_extension_waits_for_a_judge_that_leaves_after_its_last_task(memory, dealt, tmp_path):
    memory.run()
    for site, file in dealt[1].items():
        memory.switch_on(site, relabelled(file, tmp_path / f"{site}.npz", lambda labels: labels[::-1]))
    memory.once(GateRequest, memory.switch_off)
    with pytest.raises(StillWaiting):
        memory.run(out=tmp_path / "wrong", extend=memory.out)
    assert memory.said.notes[-1].startswith("Waiting for hall, whose images")


SPOILT = {
    "impossible sums": lambda arrays: arrays | {"fit/triangle": arrays["fit/triangle"] + 2**60},
    "impossible sums.": lambda arrays: arrays | {"aside/counts": -arrays["aside/counts"]},
    "wrong shape": lambda arrays: arrays | {"fit/counts": arrays["fit/counts"][1:]},
}


@pytest.mark.parametrize("fault", SPOILT)
def test_a_client_whose_reply_was_rejected_brings_those_images_with_the_next_task(memory, dealt, fault):
    def tamper(name, request, reply):
        if name == "porch" and isinstance(request.message, SumsRequest) and request.message.task == 0:
            request_id, message, arrays = unpack(reply)
            return pack(request_id, message, SPOILT[fault](arrays))
        return reply

    memory.tamper = tamper
    memory.run()
    assert any(fault in warning for warning in memory.said.warnings)
    toy.assert_same_model(memory.out, dealt[0])


def test_a_late_reply_is_not_counted_as_well_as_its_repeat(memory, dealt):
    memory.slow = lambda name, message: 12 * (name == "shed" and getattr(message, "task", None) == 0)
    waits = memory.slow
    memory.slow = lambda name, message: waits(name, message) or 4 * isinstance(message, SumsRequest)
    memory.run(deadline=10)
    assert any("stale" in warning for warning in memory.said.warnings)
    toy.assert_same_model(memory.out, dealt[0])


def test_a_client_refuses_an_encoder_with_another_hash(memory):
    def spoil(name, request, reply):
        for path in (memory.out / "encoders").glob("*"):
            path.unlink()  # it is linked to the cache's copy
            path.write_bytes(b"other")
        return reply

    memory.tamper = spoil
    with pytest.raises(drod.DrodError, match="does not have the hash"):
        memory.run()
    assert not list(memory.root.glob("fleet/clients/*/encoders/*"))


def test_a_local_fleet_equals_the_simulator_and_can_be_extended_by_it(settings, toy_photos, tmp_path):
    two = settings | {"fleet.roster": {"hall": 0, "shed": 2}}
    results = fleet.local("frozen", data=toy_photos, out=tmp_path / "local", overrides=two)
    simulated = drod.run("frozen", data=toy_photos, out=tmp_path / "simulated", overrides=two)
    toy.assert_same_model(tmp_path / "local", tmp_path / "simulated")
    assert tiny.measured(results) == tiny.measured(simulated)
    drod.extend(tmp_path / "local", data=toy_photos, out=tmp_path / "again")
    toy.assert_same_model(tmp_path / "again", tmp_path / "simulated")
