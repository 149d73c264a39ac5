"""Everything that runs where the images are."""

from drod.trained.local.responder import Responder
from drod.trained.local.state import ClientState, Shard
