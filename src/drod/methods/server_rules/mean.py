"""The covering average of FjORD and HeteroFL, which is FedAvg when there is one tier."""

from collections.abc import Iterable

from drod.methods.clock import Clock
from drod.methods.server_rules.base import ServerRule
from drod.nn.slicing import Update, merge
from drod.nn.tensors import Tensors


class Mean(ServerRule):
    def aggregate(
        self, weights: Tensors, updates: Iterable[Update], clock: Clock, memory: Tensors
    ) -> Tensors:
        return merge(weights, updates)
