"""The smaller tiers as views of a client's own."""

from drod.nn.backbones import Layout
from drod.nn.tensors import Tensors, corner


class TierViews:
    """Tensors shaped like a client's weights, cut to each smaller tier on first use. Nothing is copied."""

    def __init__(self, tensors: Tensors, layouts: tuple[Layout, ...], trainable: bool = False) -> None:
        self.whole = tensors
        self._layouts, self._trainable = layouts, trainable
        self._views: dict[int, Tensors] = {}

    def __getitem__(self, tier: int) -> Tensors:
        if tier not in self._views:
            # A detached view is a leaf of its own, so its gradient has its size and not the whole tensor's.
            self._views[tier] = {
                name: corner(self.whole[name], size).detach().requires_grad_(self._trainable)
                for name, size in self._layouts[tier].sizes.items()
            }
        return self._views[tier]
