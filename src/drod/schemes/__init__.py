"""Schemes: which weights a client gets each round, and which sub-models its steps train."""

from drod.registry import Registry
from drod.schemes.base import Assignment, Scheme, Step
from drod.schemes.fedavg import FedAvg
from drod.schemes.fedrolex import FedRolex
from drod.schemes.fiarse import Fiarse
from drod.schemes.fjord import Fjord
from drod.schemes.heterofl import HeteroFL
from drod.schemes.scalefl import ScaleFL

SCHEMES = Registry(
    "method.scheme",
    Scheme,
    {
        "fjord": Fjord,
        "fedavg": FedAvg,
        "heterofl": HeteroFL,
        "fedrolex": FedRolex,
        "fiarse": Fiarse,
        "scalefl": ScaleFL,
    },
)

__all__ = ["SCHEMES", "Assignment", "Scheme", "Step"]
