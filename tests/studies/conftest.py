from unittest import mock

import pytest

from drod.methods.server_rules import SERVER_RULES


@pytest.fixture(autouse=True)
def _own_registry():
    """Keep the plugins of these tests from the tests that run over everything registered."""
    with mock.patch.dict(SERVER_RULES):
        yield
