"""The same training on real machines, with Flower as the transport. The names below are public."""

from drod.fleet.api import (
    add,
    client,
    discard,
    init,
    local,
    remove,
    retry,
    revoke,
    rollback,
    server,
    status,
    watch_client,
    watch_server,
)

__all__ = [
    "add",
    "client",
    "discard",
    "init",
    "local",
    "remove",
    "retry",
    "revoke",
    "rollback",
    "server",
    "status",
    "watch_client",
    "watch_server",
]
