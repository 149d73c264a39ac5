"""Joint training, the upper bound: all classes from the first round."""

import numpy as np

from drod._utils.seeds import generator
from drod.methods.clock import Clock
from drod.methods.continual.base import Continual
from drod.settings import Settings


class Joint(Continual):
    pools_tasks = True
    replayable = True


def rows_for_round(rows: np.ndarray, settings: Settings, clock: Clock, client: int) -> np.ndarray:
    """All `rows`; or under `pools_tasks` one task's worth, so that a round has its usual number of steps."""
    portions = clock.rounds // settings.train.rounds
    if portions == 1:
        return rows
    epoch, portion = divmod(clock.round, portions)
    return generator(settings.seed, "portions", clock.task, epoch, client).permutation(rows)[
        portion::portions
    ]
