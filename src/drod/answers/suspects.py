"""Which labels look wrong. It needs only a finished tier and a client's own photos."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drod.answers.likeness import TINY
from drod.answers.output import Outputs
from drod.answers.rule import Rule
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


def scores_for_labels(batches: Iterable[Outputs], rule: Rule) -> NDArray[np.float64]:
    """[N, classes], for images that the tier has learnt: its own scores, and their likeness to each class.

    Each is in units of its usual spread over the classes, so that the margins of different tiers compare.
    """
    assert rule.means is not None
    pairs = ((scores, rule.likenesses(features)) for scores, features in batches)
    scores, likenesses = map(np.concatenate, zip(*pairs, strict=True))
    # A class with no mean is judged by the head alone.
    likenesses = np.where(rule.means.any(axis=0), likenesses, likenesses.max(axis=1, keepdims=True))
    of_head, of_means = (part / (part.std(axis=1).mean() + TINY) for part in (scores, likenesses))
    return np.asarray(of_head + _WEIGHT_OF_MEANS * of_means)
