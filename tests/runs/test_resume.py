import errno
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tiny
import torch

import drod
from drod import trained
from drod.runs.folder import claim_folder

pytestmark = pytest.mark.usefixtures("no_report")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def model_bytes(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture
def stopped(patterns, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tiny.run(patterns, tmp_path / "run", display=tiny.Notes(stop_after=3))
    return tmp_path / "run"


def test_a_killed_process_is_resumed_by_the_same_command(patterns, tmp_path):
    longer, out = {"train.rounds": 12}, tmp_path / "killed"
    command = [sys.executable, "-m", "drod", "run", "demo", "--data", patterns, "--out", out]
    command += [f"--set={key}={value}" for key, value in (tiny.TINY | longer).items()]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not (out / "checkpoint" / "state.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert not (out / "results.json").exists()
    (out / "checkpoint" / ".state.safetensors.0.partial").write_text("half a checkpoint")

    notes = tiny.Notes()
    resumed, whole = tiny.run(patterns, out, longer, notes), tiny.run(patterns, tmp_path / "whole", longer)
    assert notes.rounds < 36
    assert model_bytes(out) == model_bytes(tmp_path / "whole")
    assert tiny.measured(resumed) == tiny.measured(whole)
    rounds = [json.loads(line) for line in (out / "rounds.jsonl").read_text().splitlines()]
    assert [(line["task"], line["round"]) for line in rounds] == [divmod(index, 12) for index in range(36)]
    assert not list(out.rglob("*.partial"))


@pytest.mark.parametrize("file", ["state.safetensors", "model.safetensors"])
def test_a_full_disk_loses_nothing(file, stopped, patterns, tmp_path, monkeypatch):
    write_bytes = Path.write_bytes

    def until_full(path, data):
        if file not in path.name:
            return write_bytes(path, data)
        write_bytes(path, data[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", until_full)
        with pytest.raises(drod.DrodError, match=f"{file}: No space left"):
            tiny.run(patterns, stopped)
    notes = tiny.Notes()
    tiny.run(patterns, stopped, display=notes)
    tiny.run(patterns, tmp_path / "whole")
    assert notes.rounds <= 3
    assert model_bytes(stopped) == model_bytes(tmp_path / "whole")


def flip_a_bit(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: flip_a_bit(data, len(data) - 5000),
        lambda data: flip_a_bit(data, data.index(b"bytes_sent") + 14),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_kept(damage, stopped, patterns):
    path = stopped / "checkpoint" / "state.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    before = contents(stopped)
    with pytest.raises(drod.DrodError, match=r"state\.safetensors is damaged"):
        tiny.run(patterns, stopped)
    assert contents(stopped) == before


def test_other_settings_are_refused_by_name_but_the_runtime_may_change(stopped, patterns):
    before = contents(stopped)
    with pytest.raises(drod.DrodError, match=r"seed \(0 there, 1 here\), train\.lr"):
        tiny.run(patterns, stopped, {"train.lr": 0.2, "seed": 1})
    with pytest.raises(drod.DrodError, match=r"options\.fjord\.distill"):
        tiny.run(patterns, stopped, {"options.fjord.distill": True})
    assert contents(stopped) == before
    assert tiny.run(patterns, stopped, {"runtime.workers": 3}).hardware["workers"] == "3"


@pytest.mark.parametrize("stop_after", [3, None])
def test_other_data_under_the_same_name_is_refused(stop_after, tmp_path):
    data = tiny.write_patterns(tmp_path / "data.npz")
    try:
        tiny.run(data, tmp_path / "run", display=tiny.Notes(stop_after))
    except KeyboardInterrupt:
        assert stop_after
    before = contents(tmp_path / "run")
    with pytest.raises(drod.DrodError, match="other data"):
        tiny.run(tiny.write_patterns(data, seed=1), tmp_path / "run")
    assert contents(tmp_path / "run") == before


def test_a_folder_in_use_is_refused(stopped, patterns):
    with (
        claim_folder(stopped, drod.load_settings(stopped / "config.toml"), trained.resolve),
        pytest.raises(drod.DrodError, match="Another process"),
    ):
        tiny.run(patterns, stopped)


def test_somebody_elses_files_are_not_overwritten(patterns, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(drod.DrodError, match=r"holds results\.json"):
        tiny.run(patterns, tmp_path)
    assert contents(tmp_path) == {tmp_path / "results.json": b"mine"}


def test_another_programs_config_is_named_as_the_fault(patterns, tmp_path):
    (tmp_path / "config.toml").write_text('title = "mine"')
    with pytest.raises(drod.DrodError, match=r"config\.toml is not a run's.*another --out"):
        tiny.run(patterns, tmp_path)


def test_results_that_were_kept_without_their_checkpoint_are_not_overwritten(patterns, tmp_path):
    tiny.run(patterns, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    shutil.rmtree(tmp_path / "checkpoint")
    before = contents(tmp_path)
    with pytest.raises(drod.DrodError, match=r"would overwrite results\.json"):
        tiny.run(patterns, tmp_path)
    assert contents(tmp_path) == before


def test_a_finished_run_is_left_alone_and_its_config_repeats_it(patterns, tmp_path):
    first, before = tiny.run(patterns, tmp_path / "first"), contents(tmp_path / "first")
    assert tiny.run(patterns, tmp_path / "first") == first
    assert contents(tmp_path / "first") == before
    drod.run(tmp_path / "first" / "config.toml", out=tmp_path / "second")
    assert model_bytes(tmp_path / "second") == model_bytes(tmp_path / "first")


def test_only_the_seed_decides_the_weights(patterns, tmp_path):
    fleet = {"fleet.clients": [2, 2, 2], "data.crop_padding": 1, "data.flip": True}
    tiny.run(patterns, tmp_path / "alone", fleet)
    torch.manual_seed(123)
    generator_before = torch.get_rng_state()
    tiny.run(patterns, tmp_path / "side_by_side", fleet | {"runtime.workers": 4})
    tiny.run(patterns, tmp_path / "other", fleet | {"seed": 1})
    assert (
        model_bytes(tmp_path / "alone")
        == model_bytes(tmp_path / "side_by_side")
        != model_bytes(tmp_path / "other")
    )
    assert torch.equal(torch.get_rng_state(), generator_before)


def test_a_buffer_is_written_only_in_a_round_that_changes_it(patterns, tmp_path, monkeypatch):
    write_bytes, names = Path.write_bytes, []

    def recorded(path, data):
        names.append(path.parent.name if "safetensors" in path.name else "")
        return write_bytes(path, data)

    monkeypatch.setattr(Path, "write_bytes", recorded)
    tiny.run(patterns, tmp_path, {"train.rounds": 3, "continual.method": "derpp"})
    assert names.count("buffers") == 3 * 3  # clients × tasks
    assert len(list((tmp_path / "checkpoint" / "buffers").iterdir())) == 3


def test_a_lost_buffer_is_named(stopped, patterns):
    next((stopped / "checkpoint" / "buffers").glob("1-*")).unlink()
    with pytest.raises(drod.DrodError, match=r"Cannot read .*buffers.1-"):
        tiny.run(patterns, stopped)


@pytest.mark.parametrize(("cores", "threads"), [("auto", "2"), (3, "1")])
def test_auto_keeps_its_threads_on_another_machine(cores, threads, patterns, tmp_path, monkeypatch):
    monkeypatch.setattr("drod.nn.engine.runtime.usable_cores", lambda: 6)
    with pytest.raises(KeyboardInterrupt):
        tiny.run(patterns, tmp_path, {"runtime.cores": "auto"}, tiny.Notes(stop_after=5))
    monkeypatch.setattr("drod.nn.engine.runtime.usable_cores", lambda: 3)
    assert tiny.run(patterns, tmp_path, {"runtime.cores": cores}).hardware["threads_per_worker"] == threads
