"""The size of a sub-model, and what it costs."""

from dataclasses import dataclass
from typing import NamedTuple

TOLERANCE = 0.005
"""A tier is matched when its cost is this near its target."""


@dataclass(frozen=True)
class Shape:
    """How wide and how deep one tier is: a width for each stage and each block, and where it ends.

    A shape says how many channels a tier has. The scheme picks which ones. ResNet-18 has four stages of two
    blocks, so its whole shape is `Shape((64, 128, 256, 512), (64, 64, 128, 128, 256, 256, 512, 512), (8,))`.
    """

    stream: tuple[int, ...]
    """Channels that each stage's shortcuts carry; 0 for a stage past the last exit."""
    hidden: tuple[int, ...]
    """Channels inside each block's branch; 0 drops the branch."""
    exits: tuple[int, ...]
    """How many blocks come before each classifier, ascending. The last is the model's output."""
    exit_convs: int = 0
    """Convolutions before a classifier that is not at the network's end."""
    side: int = 0
    """The side to which the sub-model shrinks its images first; 0 to leave them as they are."""

    def contains(self, other: "Shape") -> bool:
        """Whether this shape is at least as wide as `other` everywhere, and has all its exits."""
        widths = zip(self.stream + self.hidden, other.stream + other.hidden, strict=True)
        return all(ours >= theirs for ours, theirs in widths) and set(self.exits) >= set(other.exits)


class Cost(NamedTuple):
    macs: int
    """Multiply-adds of the convolutions, linear layers and attention, for one image."""
    params: int
