from contextlib import ExitStack, closing

import pytest
from fleet.watched import WatchedFleet

ROSTER = {"hall": 0, "porch": 1, "shed": 1}


@pytest.fixture
def make_fleet(encoders, tmp_path, no_report, monkeypatch):
    """A started fleet of either learner, with every client switched on."""

    def quick_export(run, out, tier, *arguments):
        out.write_text(f"tier {tier} of {arguments[-1]}")

    def make(learner, overrides=None, exports=False, start=True, **policy):
        if learner == "frozen":
            own = {"model.encoders": encoders[1:], "data.image_size": 8, "runtime.cores": 1}
        else:
            own = {"train.rounds": 2, "train.epochs": 2}
            if not exports:  # PyTorch's exporter takes longer than all the rest
                monkeypatch.setattr("drod.fleet.service.versions.export_tier", quick_export)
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
