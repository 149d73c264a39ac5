"""FedAvg (McMahan et al., 2017) on nested models: each client always trains its own tier."""

from drod.methods.schemes.base import Scheme


class FedAvg(Scheme):
    replayable = True
