"""The side that merges. It reads no training image, and reaches clients only through a transport."""

from drod.server.record import RoundRecord
from drod.server.rounds import Schedule, Server
from drod.server.state import ServerState

__all__ = ["RoundRecord", "Schedule", "Server", "ServerState"]
