"""Which photos of a new batch are held out. Near-copies stay on one side, also across batches."""

from collections.abc import Sequence

import numpy as np

from drod.data.checks.copies import find_copies, is_among
from drod.data.checks.leaks import merged_units
from drod.data.dataset import THUMBNAIL_SIDE, Mask, Records, Seen, Signatures, Split
from drod.data.holdout import hold_out_of_update
from drod.data.load import TEST_SHARE


def draw_held_out(
    records: Records, labels: Sequence[str], seen: Seen, groups_copies: bool
) -> tuple[Mask, Signatures]:
    """For N photos. `seen` has the signatures of the earlier batches' photos.

    A class may be left with no training photo, which the caller mends.
    """
    keys, numbers = records["key"].copy(), np.unique(labels, return_inverse=True)[1]
    is_comparable = (np.minimum(records["width"], records["height"]) >= THUMBNAIL_SIDE) & groups_copies
    copies = find_copies(keys, lambda rows: records["thumbnail"][rows], numbers, is_comparable)
    split = Split(records["thumbnail"], numbers, keys, groups=merged_units(keys, copies.clusters))
    drawn = hold_out_of_update(split, TEST_SHARE, learnt=numbers.tolist())
    trained, scored = (is_among(copies.signatures, earlier) for earlier in seen)
    return (drawn | scored) & ~trained, copies.signatures
