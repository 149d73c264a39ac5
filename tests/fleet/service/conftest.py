from contextlib import ExitStack, closing

import pytest
from fleet.watched import WatchedFleet

ROSTER = {"hall": 0, "porch": 1, "shed": 1}


@pytest.fixture
def no_export(monkeypatch):
    """PyTorch's exporter takes longer than a tiny update. The month runs the real one."""

    def write_name(run, out, tiers, plugins):
        for tier in tiers:
            (out / f"{tier}.onnx").write_text(f"tier {tier} of version {run.name}")
            (out / f"{tier}.onnx.json").write_text("{}")

    monkeypatch.setattr("drod.fleet.service.versions.export_in_child", write_name)


@pytest.fixture
def make_fleet(encoders, tmp_path, no_report, request):
    """A started fleet of either learner, with every client switched on."""

    def make(learner, overrides=None, start=True, **policy):
        if learner == "frozen":
            own = {"model.encoders": encoders[1:], "data.image_size": 8, "runtime.cores": 1}
        else:
            own = {"train.rounds": 2, "train.epochs": 2}
            request.getfixturevalue("no_export")
        given, preset = own | {"fleet.roster": ROSTER} | (overrides or {}), learner.replace("trained", "demo")
        made = stack.enter_context(closing(WatchedFleet(tmp_path, given, preset, **policy)))
        if start:
            for name in made.folders:
                made.switch_on(name)
            made.start()
        return made

    with ExitStack() as stack:
        yield make


@pytest.fixture
def frozen(make_fleet):
    """Version 1 knows four classes, from every site."""
    made = make_fleet("frozen")
    for name in ROSTER:
        made.drop(name, ["ant", "bee", "cat", "dog"], 15)
    assert made.settle().version == 1
    return made
