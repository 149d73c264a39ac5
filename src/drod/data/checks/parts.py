"""Tells different parts from copies, where images of all classes share one look.

On a production line or before a fixed camera, all images match a template, and a defect is all that differs.
Two such images are copies only if they also depart from the template alike.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from drod.data.dataset import Integers, Mask

Greys = NDArray[np.float32]
"""[N, 256] from 0 to 255."""

_FEWEST_FOR_A_TEMPLATE = 6
_MOST_FOR_A_TEMPLATE = 64
_LEAST_CORRELATION = 0.9
_MOST_NOISE = 2.5


class Templates:
    """Each image's template: that of its set of near-copies if that spans labels, or else that of all."""

    def __init__(
        self, greys: Callable[[Integers], Greys], clusters: Integers, labels: Integers, are_all_aligned: bool
    ) -> None:
        """For N different images, in an order that is as good as random."""
        sizes = np.bincount(clusters)
        spans = np.unique(clusters[labels != labels[clusters]])
        members = [np.flatnonzero(clusters == own) for own in spans[sizes[spans] >= _FEWEST_FOR_A_TEMPLATE]]
        self._place = np.full(len(clusters), 0 if are_all_aligned else -1)
        for place, own in enumerate(members, 1):
            self._place[own] = place
        every = np.arange(len(clusters))
        self._greys = np.stack(
            [np.median(greys(own[:_MOST_FOR_A_TEMPLATE]), axis=0) for own in (every, *members)]
        )

    @property
    def are_aligned(self) -> Mask:
        """[N]: which images have a template."""
        return self._place >= 0

    def agree(self, images: Integers, first: Greys, second: Greys, has_one_label: Mask) -> Mask:
        """Which pairs may be copies. `images` are the first ones. Under two labels, only noise may differ."""
        template = self._greys[self._place[images]]
        ours, theirs = _departure(first, template), _departure(second, template)
        lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
        are_alike = (ours * theirs).sum(axis=1) > _LEAST_CORRELATION * lengths
        is_noise = np.abs(_departure(first, second)).max(axis=1) <= _MOST_NOISE
        agree: Mask = ~self.are_aligned[images] | (are_alike & (has_one_label | is_noise))
        return agree


def _departure(greys: Greys, others: Greys) -> Greys:
    """What is left of each image once the other is taken from it, at the exposure that fits best."""
    ours, theirs = (own - own.mean(axis=1, keepdims=True) for own in (greys, others))
    gain = (ours * theirs).sum(axis=1, keepdims=True) / (np.square(theirs).sum(axis=1, keepdims=True) + 1)
    left: Greys = ours - gain * theirs
    return left
