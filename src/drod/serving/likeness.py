"""Compares photos by their features: which look alike, and which do not look like their class."""

from functools import cache

import numpy as np

from drod.data.dataset import Integers
from drod.runs.model import Floats

_SKETCH_WIDTH = 256
_LEAST_COSINE = 0.5
_MOST_GROUPS = 100
_MOST_CANDIDATES = 500
_REFINEMENTS = 3


def sketch(features: Floats) -> Floats:
    """[N, D] to [N, 256], with about the same angles between the rows."""
    return _unit(features) @ _projection(features.shape[1])


def group_by_likeness(sketches: Floats, centre: Floats) -> list[Integers]:
    """The rows of each group, most typical first. Rows that are like no other are in no group.

    `centre` is the mean sketch of all photos. What they all share says nothing about their kind.
    """
    directions = _unit(sketches - centre)
    left = np.arange(len(sketches))
    groups: list[Integers] = []
    while len(left) > 1 and len(groups) < _MOST_GROUPS:
        rows = directions[left]
        candidates = rows[:: -(-len(rows) // _MOST_CANDIDATES)]
        middle = candidates[(candidates @ candidates.T >= _LEAST_COSINE).sum(axis=1).argmax()]
        for _ in range(_REFINEMENTS):
            middle = _unit(rows[rows @ middle >= _LEAST_COSINE].sum(axis=0))
        cosines = rows @ middle
        if (size := int((cosines >= _LEAST_COSINE).sum())) < 2:
            break
        order = np.argsort(-cosines, kind="stable")
        groups.append(left[order[:size]])
        left = np.sort(left[order[size:]])
    return groups


def likeness_to_classes(sketches: Floats, labels: Integers, centre: Floats) -> Floats:
    """[N, classes]: each photo's cosine to the mean of each class's other photos.

    A model of few photos has learnt their wrong labels by heart, which leaving the photo out undoes.
    """
    directions = _unit(sketches - centre)
    sums = np.zeros((labels.max() + 1, directions.shape[1]), np.float32)
    np.add.at(sums, labels, directions)
    cosines: Floats = directions @ _unit(sums).T
    others = _unit(sums[labels] - directions)
    is_alone = np.bincount(labels)[labels] == 1
    cosines[np.arange(len(labels)), labels] = np.where(is_alone, 1, (directions * others).sum(axis=1))
    return cosines


@cache
def _projection(width: int) -> Floats:
    return np.random.default_rng(0).standard_normal((width, _SKETCH_WIDTH), np.float32)


def _unit(vectors: Floats) -> Floats:
    unit: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), np.float32(1e-12))
    return unit
