"""The global weights that a run from scratch begins with."""

from drod.model import Ladder
from drod.settings import Settings
from drod.tensors import Tensors


def initial_weights(ladder: Ladder, settings: Settings) -> Tensors:
    return ladder.layouts[0].initial_weights(settings.seed)
