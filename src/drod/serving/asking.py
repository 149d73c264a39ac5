"""The order in which the page asks for labels."""

from typing import NamedTuple

import numpy as np

from drod.data.dataset import Integers
from drod.runs.model import Floats

_LEAST_CERTAIN_SHARE = 0.1
_FEWEST_LEAST_CERTAIN = 100


class Question(NamedTuple):
    """Photos with one suggested class, the least certain first."""

    suggested: int
    is_least_certain: bool
    rows: Integers


def questions(logits: Floats) -> list[Question]:
    """For the photos with these `logits` [N, classes]. Certainty is the lead of the best class over the next.

    The least certain tenth of all photos comes first. Asking for whole classes in turn would teach less
    than a random order.
    """
    second, first = np.sort(np.hstack([logits, logits.min(axis=1, keepdims=True)]), axis=1)[:, -2:].T
    ranked = np.argsort(first - second, kind="stable")
    count = max(_FEWEST_LEAST_CERTAIN, int(_LEAST_CERTAIN_SHARE * len(ranked)))
    found = []
    for is_least_certain, rows in ((True, ranked[:count]), (False, ranked[count:])):
        suggested = logits[rows].argmax(axis=1)
        for label in dict.fromkeys(suggested.tolist()):
            found.append(Question(label, is_least_certain, rows[suggested == label]))
    return found
