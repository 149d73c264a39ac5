"""What a server rule is."""

from collections.abc import Iterable

from drod.methods.clock import Clock
from drod.methods.registry import Method
from drod.nn.slicing import Update
from drod.nn.tensors import Tensors


class ServerRule(Method):
    def aggregate(
        self, weights: Tensors, updates: Iterable[Update], clock: Clock, memory: Tensors
    ) -> Tensors:
        """The next global weights. Leave `weights` as they are: clients are still reading them.

        `updates` arrive once, in the order of client ids. Tensors put in `memory` are there next round.
        """
        raise NotImplementedError
