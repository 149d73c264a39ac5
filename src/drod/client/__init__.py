"""Everything that runs where the images are."""

from drod.client.client import Client
from drod.client.pool import Shard
from drod.client.state import ClientState

__all__ = ["Client", "ClientState", "Shard"]
