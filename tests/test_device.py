"""`pip install ./device`: the same source, with fewer dependencies."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager

import drod
from drod._utils.extras import MODULES
from drod.cli import NOT_ON_DEVICES

ROOT = Path(__file__).parents[1]
ABSENT = (*NOT_ON_DEVICES, "pyarrow", "onnx", "onnxscript", "timm")


def project(folder):
    """The metadata that pip is given."""
    return ProjectMetadata(str(folder), PluginManager())


def by_name(requirements):
    return {requirement.name.replace("-", "_"): requirement for requirement in requirements.values()}


def on_a_device(program, *arguments):
    program = f"import sys; sys.modules |= dict.fromkeys({ABSENT}); {program}"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def drod_on_a_device(*arguments):
    return on_a_device("import drod.cli; drod.cli.main()", *arguments)


def test_the_device_has_the_projects_own_version_and_requirements_less_the_heavy_ones():
    full = project(ROOT)
    device = project(ROOT / "device")
    assert (device.name, device.version) == (full.name, full.version)
    assert device.core.scripts == {"drod": "drod.cli:main"}
    extras = full.core.optional_dependencies_complex
    wanted = by_name(full.core.dependencies_complex | extras["flower"] | extras["onnx"] | extras["serve"])
    assert by_name(device.core.dependencies_complex) == {
        name: requirement for name, requirement in wanted.items() if name not in ABSENT
    }
    assert device.core.optional_dependencies == {
        "parquet": [str(wanted["pyarrow"])],
        "privacy": list(extras["privacy"]),
    }


def test_every_extra_that_an_error_can_name_exists():
    assert MODULES.keys() == project(ROOT).core.optional_dependencies.keys() - {"dev"}


def test_every_module_of_a_frozen_client_imports_without_the_heavy_packages():
    source = ROOT / "src"
    paths = [
        *source.glob("drod/data/**/*.py"),
        *source.glob("drod/fleet/client_app/**/*.py"),
        *source.glob("drod/serving/*.py"),
    ]
    names = {".".join(path.relative_to(source).with_suffix("").parts) for path in paths}
    names |= {
        "drod.cli",
        "drod.frozen.photos",
        "drod.frozen.export",
        "drod.deploy.evaluation",
        "drod.deploy.prediction",
    }
    imported = on_a_device(f"import {', '.join(name.removesuffix('.__init__') for name in names)}")
    assert imported.returncode == 0, imported.stderr


def test_a_trained_networks_export_answers_without_the_heavy_packages(patterns, tmp_path, no_report):
    tiny.run(patterns, tmp_path / "run", {"data.tasks": 1, "train.rounds": 1})
    exported = drod.export(tmp_path / "run", tier=2, out=tmp_path / "m.onnx").path
    program = "import drod, numpy; print(drod.Predictor(sys.argv[1])(numpy.ones((8, 8, 3))).probability)"
    expected = drod.Predictor(tmp_path / "run", tier=2)(np.ones((8, 8, 3))).probability
    assert float(on_a_device(program, exported).stdout) == pytest.approx(expected, abs=1e-3)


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
