import pytest

from drod.methods.server_rules import SERVER_RULES


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    """Keep the plugins of these tests from the tests that run over everything registered."""
    monkeypatch.setattr(SERVER_RULES, "_classes", dict(SERVER_RULES))
