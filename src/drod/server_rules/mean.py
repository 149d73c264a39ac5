"""The covering average of FjORD and HeteroFL, which is FedAvg when there is one tier."""

from collections.abc import Iterable

from drod.clock import Clock
from drod.server_rules.base import ServerRule
from drod.slicing import Update, merge
from drod.tensors import Tensors


class Mean(ServerRule):
    def aggregate(
        self, weights: Tensors, updates: Iterable[Update], clock: Clock, memory: Tensors
    ) -> Tensors:
        return merge(weights, updates)
