"""Experience replay (Chaudhry et al., 2019): one cross-entropy over new and replayed images."""

from drod.methods.continual.base import Continual


class ER(Continual):
    buffer = "reservoir"
    replay_draws = 1
    replayable = True
