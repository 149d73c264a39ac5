"""Fleets' folders from the first release open, resume and extend.

A round here is one step, so its loss follows smoothly from the stored weights and buffers.
"""

import shutil
import tomllib
from pathlib import Path

import pytest
from compatibility import stored
from compatibility.numerics import losses
from compatibility.support import released
from PIL import Image

import drod
import drod.fleet

LOSSES = released("fleets")["losses"]

needs_caddy = pytest.mark.skipif(not shutil.which("caddy"), reason="a fleet's server needs caddy on PATH")


@pytest.fixture(autouse=True)
def _among_the_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored.unpack("fleets")


def close_to(numbers):
    return pytest.approx(numbers, rel=0, abs=1e-4)


def test_clients_are_added_to_and_revoked_from_a_released_fleet():
    stored.give_keys(fleet := Path("finished"))
    attic = drod.fleet.add(fleet / "server", "attic", tier=1)
    drod.fleet.revoke(fleet / "server", "hall")
    listing = tomllib.loads((fleet / "server" / "fleet.toml").read_text("utf-8"))
    assert {name: client["tier"] for name, client in listing["clients"].items()} == {"shed": 1, "attic": 1}
    assert tomllib.loads((attic / "config.toml").read_text("utf-8"))["model"]["width"] == 2


@pytest.mark.parametrize(("name", "tier"), stored.ROSTER.items())
def test_a_clients_final_model_opens_and_is_its_tier_of_the_servers(name, tier):
    Image.new("RGB", (8, 8), "orange").save("orange.png")
    [ours] = drod.predict(f"finished/clients/{name}", "orange.png")
    [servers] = drod.predict("finished/server/run", "orange.png", tier=tier)
    assert (ours.label, ours.probability) == (servers.label, pytest.approx(servers.probability))
    assert drod.evaluate(f"finished/clients/{name}").images == (4, 4, 4, 4)


@pytest.mark.slow
def test_a_stopped_local_fleet_resumes():
    before = Path("local/rounds.jsonl").read_text()
    drod.fleet.local("local/config.toml", out="local")
    assert Path("local/rounds.jsonl").read_text().startswith(before)
    assert losses(Path("local")) == close_to(LOSSES["local"])


@pytest.mark.slow
@needs_caddy
def test_a_stopped_fleet_resumes():
    stored.give_keys(fleet := Path("stopped"))
    log = fleet / "server" / "run" / "rounds.jsonl"
    before = log.read_text()
    stored.serve(fleet, "first")
    assert log.read_text().startswith(before)
    assert losses(log.parent) == close_to(LOSSES["server"])


@pytest.mark.slow
@needs_caddy
def test_a_finished_fleet_extends_with_its_clients_buffers():
    stored.give_keys(fleet := Path("finished"))
    results = stored.serve(fleet, "later", extend=fleet / "server" / "run", out="extended")
    assert sorted(results.classes) == list("abcdef")
    assert losses(Path("extended"))[0] == close_to(LOSSES["extended"][0])
