import shutil
from contextlib import closing

import pytest
from fleet.commands import Commands
from fleet.sites import Sites


@pytest.fixture(scope="session")
def sites(patterns, tmp_path_factory):
    return Sites(patterns, tmp_path_factory.mktemp("sites"))


@pytest.fixture
def commands(tmp_path_factory):
    with closing(Commands(tmp_path_factory.mktemp("logs"))) as started:
        yield started


@pytest.fixture(scope="session")
def caddy():
    if not shutil.which("caddy"):
        pytest.skip("a fleet's server needs caddy on PATH")
