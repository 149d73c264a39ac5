import json
import subprocess
import sys

import pytest
import tiny

from drod._utils.errors import printable


def test_help_imports_nothing_heavy():
    printed = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "drod", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in printed.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "pydantic", "matplotlib"}


def test_plan_prints_json_alone(command):
    status, out, _ = command("plan", "paper", "--json", "--set", "method.geometry=width")
    tier = json.loads(out)["tiers"][1]
    assert (status, tier["budget"], tier["params"], tier["macs"]) == (0, 0.25, 2_820_740, 139_322_368)
    assert (tier["stream"], tier["hidden"]) == ([32, 64, 128, 256], [32, 32, 64, 64, 128, 128, 256, 256])


def test_a_piped_run_prints_plain_lines_and_a_table_and_writes_its_folder(
    command, patterns, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    status, out, err = command(
        "run", "demo", "--data", patterns, *(f"--set={key}={value}" for key, value in tiny.TINY.items())
    )
    [folder] = (tmp_path / "runs").iterdir()
    results = json.loads((folder / "results.json").read_text())
    assert status == 0
    assert "Round 6/6" in err
    assert "\x1b" not in out + err
    assert f"{results['fleet']['class_il']:.1f}" in next(
        line for line in out.splitlines() if line.startswith("Fleet")
    )
    assert {"config.toml", "model.safetensors", "report.html", "checkpoint"} <= {
        path.name for path in folder.iterdir()
    }
    assert (results["format"], results["config"]["data"]["source"]) == (1, str(patterns))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "labtop"], "Did you mean laptop?"),
        (["run", "demo", "--data", "no/such/place"], "no/such/place"),
        (["run", "--set", "train.rounds"], "KEY=VALUE"),
        (["run", "--set", "data.tasks=11"], "data.tasks"),
        (["plan", "--jsn"], "--json"),
        (["rnu"], "rnu"),
        *(([command, "~no-such-user"], "~no-such-user") for command in ("plan", "sweep", "report")),
        (["run", "--out", "x" * 300], "x" * 300),
    ],
)
def test_a_mistake_gets_one_line_and_status_two(arguments, cause, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = command(*arguments)
    assert (status, out) == (2, "")
    assert cause in err.splitlines()[-1]
    assert len(err[err.index("Error: ") :].splitlines()) <= 2  # a cold cache adds progress lines before it
    assert not list(tmp_path.iterdir())


def test_users_text_cannot_steer_the_terminal():
    assert printable("猫\x1b[2J\r") == "猫\\x1b[2J\\r"
    assert printable("cat\u202egod, می\u200cرود") == "cat\\u202egod, می\u200cرود"


@pytest.mark.parametrize(
    ("words", "argument"), [(["sweep"], "A shipped grid"), (["fleet", "add"], "The client's name.")]
)
def test_help_describes_arguments_in_plain_text(command, words, argument):
    status, out, _ = command(*words, "--help")
    assert status == 0
    assert argument in out
    assert " [required]" in out
