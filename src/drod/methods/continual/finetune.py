"""Fine-tuning, the lower bound: train on each task's images alone."""

from drod.methods.continual.base import Continual


class Finetune(Continual):
    replayable = True
