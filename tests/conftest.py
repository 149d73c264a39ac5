import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from drod.cli import main

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    """Keep the user's cache out of the tests, and the tests off the network."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DROD_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(scope="session")
def cifar100():
    if not (folder := os.environ.get("DROD_TEST_CIFAR100")):
        pytest.skip("DROD_TEST_CIFAR100 does not name a folder of CIFAR-100's Parquet files")
    return Path(folder)


@pytest.fixture(scope="session")
def caltech():
    if not (folder := os.environ.get("DROD_TEST_CALTECH")):
        pytest.skip("DROD_TEST_CALTECH does not name a folder of Caltech-101's photos")
    return Path(folder)


@pytest.fixture(scope="session")
def patterns(tmp_path_factory):
    import tiny

    return tiny.write_patterns(tmp_path_factory.mktemp("data") / "patterns.npz")


@pytest.fixture
def no_report(monkeypatch):
    """Drawing the report takes as long as a tiny run, and has tests of its own."""
    monkeypatch.setattr(
        "drod.runs.driver.write_run_report", lambda folder, _: (folder / "report.html").touch()
    )


@pytest.fixture
def command(monkeypatch, capsys):
    """Calls `drod` in this process, and gives its status, its output and its errors."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["drod", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    import toy_encoders

    return toy_encoders.write_encoders(tmp_path_factory.mktemp("encoders"))


@pytest.fixture(scope="session")
def toy_photos(tmp_path_factory):
    from toy_encoders import photos, write_npz

    names = ["ant", "bee", "cat", "dog", "elk", "fox"]
    return write_npz(
        tmp_path_factory.mktemp("data") / "toy.npz", photos(names, 60), photos(names, 30, seed=1)
    )
