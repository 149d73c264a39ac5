"""Server rules: from a round's updates to the next global weights."""

from drod.registry import Registry
from drod.server_rules.base import ServerRule
from drod.server_rules.mean import Mean
from drod.server_rules.orthogonal import Orthogonal

SERVER_RULES = Registry(
    "method.server",
    ServerRule,
    {
        "mean": Mean,
        "orthogonal": Orthogonal,
    },
)

__all__ = ["SERVER_RULES", "ServerRule"]
