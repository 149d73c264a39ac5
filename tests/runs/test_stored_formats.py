"""Runs that a release saved keep opening. Never write a sample again: add a folder for each new format."""

import json
import shutil
from pathlib import Path

import pytest
import tiny

import drod
from drod.trained.checkpoint import read_checkpoint
from drod.trained.tensor_file import read_tensors

pytestmark = pytest.mark.usefixtures("no_report")

SAMPLES = Path(__file__).parents[1] / "samples"
HITS = [(10, 7, 0, 6, 1, 10), (10, 6, 3, 4, 2, 10)]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES / "format-1", tmp_path / "copy"))


def test_results_and_settings_read_back():
    results = drod.read_results("finished")
    assert (results.fleet.class_il, results.fleet.forgetting) == (57.5, 30)
    assert [tier.test_hits for tier in results.tiers] == HITS
    assert results.config == drod.load_settings("finished/config.toml")
    assert "57.5" in drod.report("finished", out="report").read_text(encoding="utf-8")


def test_the_model_scores_its_held_out_images_as_it_did():
    assert [tier.hits for tier in drod.evaluate("finished").tiers] == HITS


@pytest.mark.parametrize("run", ["finished", "stopped"])
def test_a_checkpoint_opens_whole(run):
    _, stored = read_tensors(Path(run, "checkpoint", "state.safetensors"), 1, "")
    assert tiny.same_tensors(read_checkpoint(Path(run)).to_stored()[1], stored)


def test_a_stopped_run_goes_on():
    logged, notes = Path("stopped/rounds.jsonl").read_text(), tiny.Notes()
    drod.run("stopped/config.toml", out="stopped", display=notes)
    log = Path("stopped/rounds.jsonl").read_text()
    assert notes.rounds == 3
    assert log.startswith(logged)
    assert [json.loads(line)["task"] for line in log.splitlines()] == [0, 0, 1, 1, 2, 2]


def test_a_finished_run_is_extended():
    extended = drod.extend("finished", data=tiny.write_patterns(Path("more.npz"), seed=1), out="extended")
    assert extended.classes == drod.read_results("finished").classes
    assert [tier.old_before for tier in extended.extension.tiers] == pytest.approx([3400 / 60, 3500 / 60])


def test_a_run_that_stopped_with_its_buffers_in_files_goes_on_as_one_of_format_1():
    shutil.copytree(SAMPLES / "format-3", "split")
    old, new = (read_checkpoint(Path(run)).to_stored()[1] for run in ("stopped", "split"))
    assert tiny.same_tensors(old, new)
    drod.run("stopped/config.toml", out="split", display=(notes := tiny.Notes()))
    assert notes.rounds == 3
