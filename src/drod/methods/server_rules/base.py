"""The base class of server rules."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from drod.methods.clock import Clock
from drod.methods.registry import Method
from drod.nn.backbones import Layout
from drod.nn.merge import Update
from drod.nn.tensors import Tensors


class ServerRule(Method):
    needs_only_totals: ClassVar[bool] = False
    """Whether a tier's weighted mean, as one update, does as well as its clients' own updates.

    Secure aggregation gives no more. The class that defines `aggregate` must say so, or one derived from it.
    """

    def for_layout(self, layout: Layout) -> "ServerRule":
        """The rule to use for a global model of that layout, if it treats some layers differently."""
        return self

    def for_tiers(self, layouts: Sequence[Layout], budgets: Sequence[float]) -> "ServerRule":
        """The rule to use for those tiers, largest first, if it treats their weights differently."""
        return self

    def aggregate(
        self, weights: Tensors, updates: Iterable[Update], clock: Clock, memory: Tensors
    ) -> Tensors:
        """The next global weights. Leave `weights` as they are: clients are still reading them.

        `updates` arrive once, in the order of client ids. Tensors put in `memory` are there next round.
        """
        raise NotImplementedError
