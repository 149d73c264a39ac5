"""The server's work in each round. It reads no training image, and reaches clients only by the exchange."""

from drod.trained.rounds.loop import Schedule, run_rounds, skip_rounds
from drod.trained.rounds.state import ServerState
