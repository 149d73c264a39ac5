"""Which labels look wrong. It needs only a finished tier and a client's own photos."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drod.answers.likeness import TINY, Means, unit
from drod.answers.rule import Outputs
from drod.data.dataset import Integers

# A head learns wrong labels by heart, and a class's mean hardly does.
_WEIGHT_OF_MEANS = 2


class Suspects(NamedTuple):
    """The images for which another class beats their label, worst first."""

    rows: Integers
    likelier: Integers
    """The best class of each."""
    margins: NDArray[np.float64]
    """By how much that beats the label."""


def rank_suspects(scores: NDArray[np.floating], labels: Integers) -> Suspects:
    """`scores` are [N, classes], and `labels` [N]."""
    margins = scores.max(axis=1) - scores[np.arange(len(labels)), labels]
    rows = np.argsort(-margins, kind="stable")[: np.count_nonzero(margins > 0)]
    return Suspects(rows, scores[rows].argmax(axis=1), margins[rows].astype(np.float64))


def scores_for_labels(batches: Iterable[Outputs], means: Means) -> NDArray[np.float64]:
    """[N, classes], for images that the tier has learnt: its own scores, and the cosines to all its `means`.

    Each is in units of its usual spread over the classes, so that the margins of different tiers compare.
    """
    pairs = ((scores, unit(features) @ means) for scores, features in batches)
    scores, cosines = map(np.concatenate, zip(*pairs, strict=True))
    # A class with no mean is judged by the head alone.
    cosines = np.where(means.any(axis=0), cosines, cosines.max(axis=1, keepdims=True))
    of_head, of_means = (part / (part.std(axis=1).mean() + TINY) for part in (scores, cosines))
    return np.asarray(of_head + _WEIGHT_OF_MEANS * of_means)
