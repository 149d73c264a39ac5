"""`pip install ./device`: the same source, with fewer dependencies."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from drod.cli import NOT_ON_DEVICES

ROOT = Path(__file__).parents[1]
ABSENT = (*NOT_ON_DEVICES, "pyarrow", "onnx", "onnxscript", "prometheus_client", "timm")


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"]


def on_a_device(program, *arguments):
    program = f"import sys; sys.modules |= dict.fromkeys({ABSENT}); {program}"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def drod_on_a_device(*arguments):
    return on_a_device("import drod.cli; drod.cli.main()", *arguments)


def test_the_device_has_the_projects_own_version_and_requirements_less_the_heavy_ones():
    full, device = project(ROOT), project(ROOT / "device")
    for key in ("name", "version", "requires-python", "license", "scripts"):
        assert device[key] == full[key]
    extras = full["optional-dependencies"]
    wanted = {*full["dependencies"], *extras["flower"], *extras["onnx"]}
    assert set(device["dependencies"]) == {one for one in wanted if re.match(r"[\w-]+", one)[0] not in ABSENT}
    assert set(device["optional-dependencies"]["parquet"]) < wanted


def test_every_module_of_a_frozen_client_imports_without_the_heavy_packages():
    source = ROOT / "src"
    paths = [*source.glob("drod/data/**/*.py"), *source.glob("drod/fleet/client_app/**/*.py")]
    names = {".".join(path.relative_to(source).with_suffix("").parts) for path in paths}
    names -= {"drod.fleet.client_app.trainer", "drod.fleet.client_app.store"}
    names |= {"drod.cli", "drod.deploy.frozen", "drod.deploy.evaluation", "drod.deploy.prediction"}
    imported = on_a_device(f"import {', '.join(name.removesuffix('.__init__') for name in names)}")
    assert imported.returncode == 0, imported.stderr


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("run demo --out {0}/run", "pip install '.[flower,onnx]'"),
        ("inspect {0}/a.parquet", "device[parquet]"),
    ],
)
def test_what_needs_more_says_what_to_install(tmp_path, command, advice):
    (tmp_path / "a.parquet").write_bytes(b"PAR1")
    ended = drod_on_a_device(*(word.format(tmp_path) for word in command.split()))
    assert (ended.returncode, "Traceback" in ended.stderr) == (2, False)
    assert advice in ended.stderr
