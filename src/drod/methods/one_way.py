"""One-way nesting: a larger tier reads a smaller one's channels, and never writes into them.

It then computes exactly the smaller tier's features, and adds its own. Otherwise the channels that only a
few clients train would disturb those that all of them do.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from drod.nn.backbones import Layout

Blocks = list[tuple[str, int, int]]
"""A convolution's weight, a number of leading outputs, and the first input that they may not read."""


def closed_blocks(layouts: Sequence[Layout]) -> Blocks:
    """The weights of `layouts[0]` that lead from a tier's own channels into the next smaller tier's."""
    blocks = []
    for larger, smaller in pairwise(layouts):
        for unit in smaller.wiring.units:
            name = f"{unit.name}.weight"
            (outputs, inputs), (all_outputs, all_inputs) = smaller.sizes[name][:2], larger.sizes[name][:2]
            # Where a larger tier has no outputs of its own, its inputs have nowhere else to go.
            if inputs < all_inputs and outputs < all_outputs:
                blocks.append((name, outputs, inputs))
    return blocks


def clear(tensors: Mapping[str, Tensor], blocks: Blocks) -> None:
    """Zero those weights, or their gradients, in place."""
    if views := [tensors[name][:outputs, inputs:] for name, outputs, inputs in blocks if name in tensors]:
        torch._foreach_zero_(views)
