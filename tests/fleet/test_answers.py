"""Rules and suspects on a real fleet."""

import numpy as np
import pytest
from fleet.in_memory import MemoryFleet
from fleet.sites import ROSTER
from privacy.recording import assert_nothing_shows

import drod
from drod.learners import open_model

pytestmark = pytest.mark.usefixtures("no_report")


def test_secure_totals_give_the_simulators_rule_and_each_site_its_own_suspects(sites, tmp_path):
    own = {"privacy.secure_aggregation": True, "fleet.roster": dict.fromkeys(ROSTER, 1), "data.tasks": 2}
    own |= {"model.calibrate": True}
    memory = MemoryFleet(tmp_path, sites.files, own)
    results = memory.run()
    assert_nothing_shows(memory.traffic, results.classes)
    simulated = open_model(sites.simulated(own)).tier(1).rule
    assert simulated.checks
    for rule in (open_model(memory.out).tier(1).rule, open_model(memory.folders["shed"]).tier(0).rule):
        assert rule.calibration == simulated.calibration
        assert np.abs(rule.means.astype(int) - simulated.means).max() <= 1
    assert all((folder / "suspects.html").exists() for folder in memory.folders.values())
    assert not list(memory.out.rglob("suspects.*"))


def test_a_client_gets_the_smaller_tier_that_stands_in_for_its_own(sites, tmp_path, monkeypatch):
    monkeypatch.setattr("drod.runs.calibration.is_clearly_worse", lambda own, other: True)
    memory = MemoryFleet(tmp_path, sites.files, {"model.calibrate": True, "data.tasks": 1})
    assert memory.run().tiers[0].stand_in == 1
    ours, theirs = (drod.evaluate(memory.folders[name], data=sites.whole) for name in ("hall", "shed"))
    assert (ours.tiers, ours.first_tier) == (theirs.tiers, 0)
