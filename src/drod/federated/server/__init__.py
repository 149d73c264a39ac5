"""The server. It reads no training image, and reaches clients only through a transport."""

from drod.federated.server.rounds import Schedule, Server
from drod.federated.server.state import ServerState
