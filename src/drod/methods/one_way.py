"""One-way nesting: a larger tier reads a smaller one's channels, and never writes into them.

It then computes the smaller tier's features and adds its own: exactly so, unless a layer such as LayerNorm
mixes channels. Otherwise the channels that only a few clients train would disturb those that all of them do.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from drod.nn.backbones import Layout

Blocks = list[tuple[str, tuple[slice, ...]]]
"""The name of a weight, and the index of a part of it that stays zero."""


def closed_blocks(layouts: Sequence[Layout]) -> Blocks:
    """The weights of `layouts[0]` that lead from a tier's own channels into the next smaller tier's."""
    blocks = []
    for larger, smaller in pairwise(layouts):
        for name, weight in smaller.hidden_weights.items():
            size, whole = smaller.sizes[name], larger.sizes[name]
            rank = weight.output_axes
            # Where a larger tier has no outputs of its own, its inputs have nowhere else to go.
            if size[:rank] != whole[:rank]:
                for axis in range(rank, len(size)):
                    if size[axis] < whole[axis]:
                        blocks.append((name, (*map(slice, size[:axis]), slice(size[axis], None))))
    return blocks


def clear(tensors: Mapping[str, Tensor], blocks: Blocks) -> None:
    """Zero those weights, or their gradients, in place."""
    if views := [tensors[name][index] for name, index in blocks if name in tensors]:
        torch._foreach_zero_(views)
