"""Server rules: from a round's updates to the next global weights."""

from drod.registry import Registry
from drod.server_rules.base import ServerRule
from drod.server_rules.mean import Mean

SERVER_RULES = Registry(
    "method.server",
    ServerRule,
    {
        "mean": Mean,
    },
)

__all__ = ["SERVER_RULES", "ServerRule"]
