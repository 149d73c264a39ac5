"""Server rules: from a round's updates to the next global weights."""

from drod.methods.registry import Registry
from drod.methods.server_rules.base import ServerRule
from drod.methods.server_rules.mean import Mean
from drod.methods.server_rules.orthogonal import Orthogonal
from drod.methods.server_rules.tiered import Tiered
from drod.nn.merge import Update, merge

SERVER_RULES = Registry(
    "method.server",
    ServerRule,
    {
        "mean": Mean,
        "orthogonal": Orthogonal,
        "tiered": Tiered,
    },
)
