"""Everything that runs where the images are."""

from drod.federated.client.client import Client
from drod.federated.client.local_data import Shard
from drod.federated.client.state import ClientState
