"""`drod fleet local`, with a real SuperLink and a process for each client."""

import signal
from pathlib import Path

import psutil
import pytest
import tiny
from fleet.commands import GATED_PLUGIN, assignments, is_alive
from fleet.sites import SETTINGS, largest_difference, write_classes

import drod
from drod import fleet
from drod.trained.checkpoint import read_checkpoint

pytestmark = pytest.mark.usefixtures("no_report")

TWO_CLIENTS = {"fleet.roster": {"hall": 0, "shed": 1}, "train.rounds": 2}
PLUGIN_BACKBONE = {
    "plugins": [str(Path(__file__).parents[2] / "examples" / "patch_net.py")],
    "model.backbone": "patch_net",
}


@pytest.mark.parametrize(
    "method",
    [
        pytest.param({}, id="er"),
        pytest.param({"continual.method": "derpp"}, id="derpp", marks=pytest.mark.slow),
        pytest.param({"method.recipe": "plus"}, id="plus", marks=pytest.mark.slow),
        pytest.param({"model.backbone": "mobilenetv2"}, id="mobilenetv2", marks=pytest.mark.slow),
        pytest.param({"model.backbone": "vit_tiny"}, id="vit_tiny", marks=pytest.mark.slow),
        pytest.param(PLUGIN_BACKBONE, id="patch_net", marks=pytest.mark.slow),
        pytest.param(
            {"method.client": "scaffold", "continual.method": "icarl"}, id="scaffold", marks=pytest.mark.slow
        ),
        pytest.param(
            {"method.client": "fedprox", "continual.method": "feature_distill"},
            id="fedprox",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_it_ends_at_the_simulators_weights_and_leaves_no_process(sites, tmp_path, method):
    before, overrides = set(psutil.Process().children(recursive=True)), TWO_CLIENTS | method
    results = fleet.local("demo", data=sites.whole, out=tmp_path, overrides=SETTINGS | overrides)
    assert set(psutil.Process().children(recursive=True)) <= before

    simulated = sites.simulated(overrides)
    assert largest_difference(tmp_path, simulated) == 0
    assert tiny.measured(results) == tiny.measured(drod.read_results(simulated))
    for ours, theirs in zip(*(read_checkpoint(run).clients for run in (tmp_path, simulated)), strict=True):
        assert len(ours.labels)
        assert tiny.same_tensors(ours.to_tensors(), theirs.to_tensors())
    assert (tmp_path / "fleet" / "clients" / "shed" / "model.safetensors").exists()


@pytest.mark.slow
def test_it_extends_a_run_as_the_simulator_does(sites, tmp_path):
    run, later = sites.simulated(TWO_CLIENTS), write_classes(tmp_path / "later.npz", ["0", "new"])
    drod.extend(run, data=later, out=tmp_path / "simulated")
    fleet.local(tmp_path / "simulated" / "config.toml", out=tmp_path / "local")
    assert largest_difference(tmp_path / "local", tmp_path / "simulated") == 0


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_the_run_resumes_through_a_killed_client(sites, tmp_path, commands):
    (plugin := tmp_path / "gated.py").write_text(GATED_PLUGIN)
    settings = assignments(TWO_CLIENTS | {"plugins": [str(plugin)], "continual.method": "gated"})
    arguments = ("fleet", "local", "demo", "--data", sites.whole, "--out", tmp_path / "run")
    gate = tmp_path / "gate"

    first = commands.start(*arguments, *settings, GATE=str(gate))
    first.until(gate.exists)
    started = first.descendants()
    assert any("flower-superlink" in " ".join(process.cmdline()) for process in started)
    listening = {c.laddr.ip for process in started for c in process.net_connections() if c.status == "LISTEN"}
    assert listening == {"127.0.0.1"}
    first.process.send_signal(signal.SIGINT)
    first.ends_with(130)
    assert not any(map(is_alive, started))
    with pytest.raises(drod.DrodError, match="buffers are with its clients"):
        drod.run(tmp_path / "run" / "config.toml", out=tmp_path / "run")

    gate.unlink()
    second = commands.start(*arguments, *settings, GATE=str(gate))
    second.until(gate.exists)
    next(process for process in second.descendants() if "drod.fleet.loopback" in process.cmdline()).kill()

    def open_the_gate():
        gate.unlink(missing_ok=True)
        return "Round 4/4" in second.output

    second.until(open_the_gate)
    second.ends_with(0)
    assert "was killed, and is started again" in second.output
    assert largest_difference(tmp_path / "run", sites.simulated(TWO_CLIENTS)) == 0


def test_too_many_processes_are_refused_before_any_starts(tmp_path):
    with pytest.raises(drod.DrodError, match="up to 64"):
        fleet.local("demo", out=tmp_path / "run", overrides={"fleet.clients": [1, 1, 63]})
    assert not (tmp_path / "run").exists()
