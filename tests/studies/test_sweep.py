"""Sweeps of real, tiny cells in real worker processes."""

import os
import pickle
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from made_up import part, results, rows, store
from recorder import Recorder
from studies.tiny import DROD, wait_until, write_grid, write_plugin
from typer.testing import CliRunner

import drod
from drod._utils.machine import usable_cores
from drod.cli import build_app
from drod.studies.manifest import failure_file, read_manifest
from drod.studies.report import describe_study
from drod.studies.sweep import runner
from drod.studies.sweep.cells import expand
from drod.studies.sweep.grid import read_grid
from drod.studies.sweep.node import pack_cell, write_folder
from drod.studies.sweep.runner import finished_results
from drod.studies.sweep.worker import Failure
from drod.trained.limits import meet_limits

posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


def write_images(path, seed):
    images = np.random.default_rng(seed).integers(0, 256, (48, 8, 8), np.uint8)
    labels = np.arange(48) % 4
    np.savez(path, x_train=images[:32], y_train=labels[:32], x_test=images[32:], y_test=labels[32:])
    return path


@pytest.fixture
def moody(tmp_path, request):
    """Settings for cells that use the plugin, on a handful of images."""
    plugin = write_plugin(tmp_path / "code", f"beside_{abs(hash(request.node.name))}")
    data = write_images(tmp_path / "images.npz", 0)
    return {"plugins": [str(plugin)], "method.server": "moody", "data.source": str(data)}


@pytest.fixture
def handed_out(monkeypatch):
    """Stands in for the workers: records the cells that would run, and fails them."""
    cells = []

    def refuse(waiting, jobs, display):
        cells.extend(waiting)
        yield from ((cell, Failure("Not run.")) for cell in waiting)

    monkeypatch.setattr(runner, "run_locally", refuse)
    return cells


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    write_images(folder / "images.npz", 0)
    write_plugin(folder / "code", "beside_swept")
    settings = {"plugins": ["code/moody.py"], "method.server": "moody", "data.source": "images.npz"}
    write_grid(folder / "grid.toml", settings, seeds=[0, 1], axes={"method.geometry": ["drod", "width"]})
    command = [*DROD, "sweep", "grid.toml", "--jobs", "2"]
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return folder, ran.stdout


@pytest.fixture
def finished(swept, tmp_path, monkeypatch):
    """A copy of a finished sweep, as the working folder."""
    monkeypatch.chdir(shutil.copytree(swept[0], tmp_path / "copy"))
    return tmp_path / "copy"


def test_two_jobs_share_the_cores_and_a_plugins_prints_stay_out_of_the_results(swept):
    folder, printed = swept
    assert printed.startswith("Cells finished: 4. Failed: 0.")
    cores = {drod.read_results(path.parent).config.runtime.cores for path in folder.rglob("results.json")}
    assert cores == {max(1, usable_cores() // 2), (usable_cores() + 1) // 2}


def test_a_cell_equals_the_run_that_its_settings_describe(finished):
    cell = next(finished.glob("runs/sweeps/width-fjord-er-seed1-*"))
    drod.run(cell / "config.toml", out=finished / "alone")
    assert (finished / "alone/model.safetensors").read_bytes() == (cell / "model.safetensors").read_bytes()


def test_the_seeds_of_a_sweep_are_averaged_in_its_report(finished):
    fingerprints = {
        drod.read_results(path.parent).data_fingerprint for path in finished.rglob("results.json")
    }
    assert len(fingerprints) == 1, "data_fingerprint must be the dataset's, which no seed changes"
    table = part(describe_study([finished])[1], "results")
    assert sorted((row[0].rstrip("†"), row[1]) for row in rows(table)) == [
        ("DROD (θ = 0.5)", "2"),
        ("Width × FjORD", "2"),
    ]


def test_another_grid_runs_only_the_cells_that_are_new(finished, handed_out):
    outcome = drod.sweep("grid.toml", overrides={"seed": 1, "runtime.cores": 5})
    assert (len(outcome.finished), handed_out, outcome.outdated) == (2, [], ())
    (finished / "more.toml").write_text((finished / "grid.toml").read_text().replace('"drod"', '"depth"'))
    assert len(drod.sweep("more.toml").finished) == 2
    assert [cell.settings.method.geometry for cell in handed_out] == ["depth", "depth"]


def test_cells_from_before_a_plugin_changed_are_flagged_and_kept(finished, handed_out):
    (finished / "code/beside_swept.py").write_text("GREETING = 'changed'\n")
    outcome = drod.sweep("grid.toml", display=(display := Recorder()))
    assert (len(outcome.outdated), handed_out) == (4, [])
    assert "before the source of code/moody.py changed" in display.warnings[0]


def test_cells_from_before_the_data_changed_do_not_pass_as_finished(finished, handed_out):
    write_images(finished / "images.npz", 1)
    assert drod.sweep("grid.toml").finished == {}


def test_a_cell_with_limits_is_known_to_be_finished(tmp_path):
    grid = write_grid(tmp_path / "grid.toml", {"fleet.limits": ["1", "0.3"]}, seeds=[0])
    (cell,) = expand(read_grid(grid), "demo", {}, tmp_path)
    ran = results().model_copy(update={"config": meet_limits(cell.settings, classes=10)})
    store(cell.folder, ran)
    assert ran.config != cell.settings
    assert finished_results(cell, None) == ran


def test_an_arm_that_changes_nothing_is_not_dropped_in_silence(tmp_path, handed_out):
    grid = write_grid(tmp_path / "grid.toml", arms={"usual": {}, "stiff": {"options.ewc.strength": 99}})
    drod.sweep(grid, out=tmp_path, display=(display := Recorder()))
    assert [cell.arm for cell in handed_out] == ["usual"]
    assert display.warnings[0].startswith("The arm stiff is left out")


@pytest.mark.parametrize("first", [0, 1])
def test_shards_counted_from_zero_or_one_cover_the_grid_once(tmp_path, handed_out, first):
    grid = write_grid(tmp_path / "grid.toml", seeds=list(range(7)))
    outcomes = [drod.sweep(grid, out=tmp_path, shard=(first + index, 3)) for index in range(3)]
    assert sorted(len(outcome.failed) for outcome in outcomes) == [2, 2, 3]
    assert sorted(cell.settings.seed for cell in handed_out) == list(range(7))
    assert len(read_manifest(outcomes[0].manifest).cells) == 7


@posix_only
def test_a_sweep_goes_on_past_a_killed_worker_and_names_each_failure(tmp_path, moody):
    grid = write_grid(tmp_path / "grid.toml", moody, axes={"options.moody.mood": ["die", "fine", "raise"]})
    ran = CliRunner().invoke(build_app(), ["sweep", str(grid), "--out", str(tmp_path)])
    killed, fine, raised = (
        tmp_path / cell.folder for cell in read_manifest(*tmp_path.glob("*.sweep.json")).cells
    )
    assert ran.exit_code == 1
    assert ran.stderr.splitlines()[-2:] == [
        f"Failed: {killed}: Its worker was killed by signal 9. If memory ran out, lower --jobs.",
        f"Failed: {raised}: ZeroDivisionError: on purpose",
    ]
    assert "Traceback" not in ran.stderr
    assert 'moody.py", line' in failure_file(raised).read_text()
    assert [path.parent for path in tmp_path.glob("*/results.json")] == [fine]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@posix_only
@pytest.mark.parametrize("stop", ["kill", pytest.param("interrupt", marks=pytest.mark.slow)])
def test_a_stopped_sweep_leaves_no_worker_and_resumes_where_it_was(tmp_path, moody, stop):
    log, calm = tmp_path / "log", tmp_path / "calm"
    options = {"options.moody": {"mood": "hang", "calm": str(calm), "log": str(log)}}
    grid = write_grid(tmp_path / "grid.toml", moody | options, seeds=[0])
    command = [*DROD, "sweep", grid, "--out", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as first:
        try:
            wait_until(lambda: any(tmp_path.glob("*/checkpoint/[!.]*")) and len(log.read_text().split()) == 2)
        finally:
            first.kill() if stop == "kill" else os.killpg(first.pid, signal.SIGINT)
        wait_until(lambda: is_gone(int(log.read_text().split()[0])))
        assert "Traceback" not in first.stderr.read()
    calm.touch()
    assert len(drod.sweep(grid, out=tmp_path).finished) == 1
    assert len(log.read_text().split()) == 3  # the first round was not run again


@pytest.mark.parametrize("form", ["file", pytest.param("package", marks=pytest.mark.slow)])
def test_a_node_runs_a_cell_from_what_it_is_sent_alone(tmp_path, moody, monkeypatch, form):
    if form == "package":
        (tmp_path / "code/moody.py").rename(tmp_path / "code/rules.py")
        source = (tmp_path / "code/rules.py").read_text()
        (tmp_path / "code/rules.py").write_text(source.replace("from beside", "from .beside"))
        (tmp_path / "code/__init__.py").touch()
        (tmp_path / "home").mkdir()
        (tmp_path / "code").rename(tmp_path / "home/moody_package")
        monkeypatch.syspath_prepend(tmp_path / "home")
        moody["plugins"] = ["moody_package.rules"]
    (cell,) = expand(read_grid(write_grid(tmp_path / "grid.toml", moody, seeds=[0])), "demo", {}, tmp_path)
    (tmp_path / "remote").write_bytes(pickle.dumps(pack_cell(cell, cell.settings)))
    shutil.rmtree(tmp_path / ("code" if form == "file" else "home"))
    script = (
        "import pathlib, pickle; from drod.studies.sweep.node import run_remote_cell; "
        f"file = pathlib.Path({str(tmp_path / 'remote')!r}); "
        "file.write_bytes(pickle.dumps(run_remote_cell(pickle.loads(file.read_bytes()))))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    files = pickle.loads((tmp_path / "remote").read_bytes())
    assert not isinstance(files, Failure), files
    write_folder(files, cell.folder)
    results = drod.read_results(cell.folder)
    assert (results.config, results.plugin_digests) == (cell.settings, cell.plugin_digests)
