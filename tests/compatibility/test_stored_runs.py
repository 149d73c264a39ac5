"""Runs and sweeps that the first release left, finished or not, go on to where it would have taken them."""

from pathlib import Path

import pytest
from compatibility import stored
from compatibility.numerics import close_to, sketch
from compatibility.support import command, released

import drod

PINNED = released("runs")
AS_STORED = {"train.recalibrate": False}
"""The changelog's step for a sweep with a short schedule."""
FINISHED, STOPPED = (Path(PINNED["cells"][key]) for key in ("finished", "stopped"))


@pytest.fixture(autouse=True)
def _among_the_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored.unpack("runs")


@pytest.mark.parametrize("name", [*stored.STOPPED, "extension"])
@pytest.mark.usefixtures("no_report")
def test_a_stopped_run_resumes_to_the_released_weights(name):
    log = Path(name, "rounds.jsonl")
    before = log.read_text()
    command("run", f"{name}/config.toml", "--out", name)
    assert log.read_text().startswith(before)  # with its times, so those rounds did not run again
    assert sketch(Path(name)) == close_to(PINNED["ends"][name])


@pytest.mark.usefixtures("no_report")
def test_a_finished_run_extends_to_the_released_weights():
    drod.extend(FINISHED, data="more.npz", out="again")
    assert sketch(Path("again")) == close_to(PINNED["ends"]["extension"])


def test_a_sweep_finds_its_finished_cell_and_reports_it():
    before = (FINISHED / "results.json").read_bytes()
    command("report", "sweep", "--out", "report")
    score = f"{drod.read_results(FINISHED).fleet.class_il:.1f}"
    assert any(score in page.read_text("utf-8") for page in Path("report").glob("*.md"))

    outcome = drod.sweep("grid.toml", out="sweep", shard=(1, 2), overrides=AS_STORED)
    assert ([folder.name for folder in outcome.finished], outcome.failed) == ([FINISHED.name], {})
    assert (FINISHED / "results.json").read_bytes() == before


@pytest.mark.slow
def test_a_sweep_resumes_its_stopped_cell():
    before = (STOPPED / "rounds.jsonl").read_text()
    outcome = drod.sweep("grid.toml", out="sweep", overrides=AS_STORED)
    assert sorted(folder.name for folder in outcome.finished) == [FINISHED.name, STOPPED.name]
    assert (STOPPED / "rounds.jsonl").read_text().startswith(before)
    assert sketch(STOPPED) == close_to(PINNED["ends"]["cell"])
