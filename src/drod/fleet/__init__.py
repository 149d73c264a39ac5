"""The same training on real machines, with Flower as the transport. The names below are public."""

from drod.fleet.api import add, client, init, local, revoke, server

__all__ = ["add", "client", "init", "local", "revoke", "server"]
