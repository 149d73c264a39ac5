"""Continual methods: the objective that keeps old classes while new ones arrive."""

from drod.continual.base import Continual
from drod.continual.bic import BiC
from drod.continual.bounds import Finetune, Joint
from drod.continual.derpp import DerPP
from drod.continual.er import ER
from drod.continual.er_ace import ErAce
from drod.continual.ewc import EWC
from drod.continual.lwf import LwF
from drod.continual.views import Batch, Classes, Examples, TaskEnd, Visit
from drod.registry import Registry

CONTINUAL_METHODS = Registry(
    "continual.method",
    Continual,
    {
        "er": ER,
        "derpp": DerPP,
        "bic": BiC,
        "ewc": EWC,
        "er_ace": ErAce,
        "lwf": LwF,
        "finetune": Finetune,
        "joint": Joint,
    },
)

__all__ = ["CONTINUAL_METHODS", "Batch", "Classes", "Continual", "Examples", "TaskEnd", "Visit"]
