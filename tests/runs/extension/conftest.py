import pytest
from months import FIRST, LATER, write_colours


@pytest.fixture(scope="session")
def march(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("march"), FIRST)


@pytest.fixture(scope="session")
def april(tmp_path_factory):
    """Two new classes, and more of a known one."""
    return write_colours(tmp_path_factory.mktemp("april"), [*LATER, "red"], seed=1)


@pytest.fixture(autouse=True)
def _no_charts(no_report):
    """No test here reads the report that a run leaves."""
