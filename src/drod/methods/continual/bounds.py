"""The floor and the ceiling that continual methods lie between."""

from drod.methods.continual.base import Continual


class Finetune(Continual):
    """Each task's images alone."""

    replayable = True


class Joint(Continual):
    """All classes from the first round."""

    pools_tasks = True
    replayable = True
