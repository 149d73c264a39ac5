"""Counts of how a tier answers labelled images. They are whole numbers, and add up over clients."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from drod.answers.likeness import of_best_class
from drod.answers.output import Outputs
from drod.answers.rule import Rule, bent
from drod.data.dataset import Integers, Mask
from drod.data.digests import Digests
from drod.results.scoring import BINS, bin_of

SCALES = tuple(product((0.0, 1.0, 16.0), np.geomspace(1e-4, 1e2, 145).tolist()))
"""Each bend and temperature that a rule can have."""

STEPS = 10_000
"""Probabilities are summed in units of 1 / STEPS."""

_SHAPES = ((len(SCALES), 2), (BINS,), (2, BINS, 3))
_ENDS = np.cumsum([np.prod(shape) for shape in _SHAPES])
SIZE = int(_ENDS[-1])
_MOST_IMAGES = 2**25

# Gaps between scores are rounded to these, so that one matrix product tries every scale.
_SMALLEST_GAP, _GAP_RATIO, _GAPS = 1e-6, 1.045, 512


class Labelled(NamedTuple):
    """Some labelled images, as a tier sees them."""

    outputs: Outputs
    labels: Integers
    digests: Digests


@dataclass(frozen=True, eq=False)
class Evidence:
    counts: NDArray[Any]
    """[SIZE]: the three tables below, one after another."""

    @classmethod
    def of(cls, rule: Rule, outputs: Outputs, labels: Integers) -> Self:
        """`rule` must have means."""
        assert rule.means is not None
        found = cls(np.zeros(SIZE, np.int64))
        scores, features = outputs
        gaps = scores.max(axis=1, keepdims=True) - scores
        is_right = scores.argmax(axis=1) == labels

        by_scale = _top_probabilities(gaps)
        found.by_scale[:, 0] = _in_steps(by_scale**2).sum(axis=0)
        found.by_scale[:, 1] = _in_steps(by_scale[is_right]).sum(axis=0)

        likeness = of_best_class(rule.likenesses(features), gaps)[:, 0]
        has_mean = rule.means.T[labels].any(axis=1)
        np.add.at(found.by_likeness, bin_of(likeness[is_right & has_mean].clip(min=0)), 1)

        answers = rule.answers(outputs)
        probabilities = answers.probabilities.max(axis=1)
        rows = np.stack([np.ones(len(labels), np.int64), is_right, _in_steps(probabilities)], axis=1)
        np.add.at(found._table(2), (answers.unknown.astype(np.int64), bin_of(probabilities)), rows)
        return found

    def __add__(self, other: "Evidence") -> "Evidence":
        return Evidence(self.counts + other.counts)

    @property
    def by_scale(self) -> NDArray[Any]:
        """[SCALES, 2]: the sums of the squared top probabilities, and of those of the right answers."""
        return self._table(0)

    @property
    def by_likeness(self) -> NDArray[Any]:
        """[BINS]: the right answers, by their likeness from 0 to 1."""
        return self._table(1)

    @property
    def known(self) -> NDArray[np.float64]:
        """[BINS, 3], by the rule's probability: the images, those right, and the probabilities' sum."""
        return np.asarray(self._table(2)[0] / (1, 1, STEPS))

    @property
    def unknown(self) -> NDArray[np.float64]:
        """The same for the images that the rule calls unknown."""
        return np.asarray(self._table(2)[1] / (1, 1, STEPS))

    @property
    def images(self) -> int:
        return round(float(self._table(2)[..., 0].sum()))

    @property
    def hits(self) -> int:
        return round(float(self._table(2)[..., 1].sum()))

    def is_possible(self) -> bool:
        """Whether some images could give these counts."""
        answers = self._table(2)
        return bool(
            ((self.counts >= 0) & (self.counts <= _MOST_IMAGES * STEPS)).all()
            and (answers <= answers[..., :1] * (1, 1, STEPS)).all()
            and (self.by_scale <= self.images * STEPS).all()
            and self.by_likeness.sum() <= self.hits <= self.images <= _MOST_IMAGES
        )

    def _table(self, index: int) -> NDArray[Any]:
        return np.split(self.counts, _ENDS[:-1])[index].reshape(_SHAPES[index])


def count_halves(rule: Rule, batches: Iterable[Labelled]) -> Integers:
    """[2, SIZE]: the `Evidence` of the held-out images that may fit a rule, and of those that check it."""
    counts = np.zeros((2, SIZE), np.int64)
    for (scores, features), labels, digests in batches:
        for half, own in enumerate((may_fit(digests), ~may_fit(digests))):
            counts[half] += Evidence.of(rule, Outputs(scores[own], features[own]), labels[own]).counts
    return counts


def may_fit(digests: Digests) -> Mask:
    """Half of the images. Their pixels decide which, so an image keeps its half from run to run."""
    return np.asarray(digests[:, 0] % 2 == 0)


def _top_probabilities(gaps: NDArray[np.float32]) -> NDArray[np.float64]:
    """[N, SCALES], from each class's gap to the best score, [N, classes]."""
    steps = np.log(np.nan_to_num(gaps).clip(min=_SMALLEST_GAP) / _SMALLEST_GAP) / np.log(_GAP_RATIO)
    places = np.rint(steps).astype(np.int64).clip(max=_GAPS - 1) + _GAPS * np.arange(len(gaps))[:, None]
    histograms = np.bincount(places.ravel(), minlength=len(gaps) * _GAPS).reshape(-1, _GAPS)
    return np.asarray(1 / (histograms.astype(np.float64) @ _odds()))


@cache
def _odds() -> NDArray[np.float64]:
    """[_GAPS, SCALES]: how likely a class with each gap is against the best. The first gap counts as 0."""
    gaps = _SMALLEST_GAP * _GAP_RATIO ** np.arange(_GAPS) * (np.arange(_GAPS) > 0)
    # Denormal numbers would slow the product down.
    return np.stack([np.exp(-bent(gaps / heat, bend).clip(max=100)) for bend, heat in SCALES], axis=1)


def _in_steps(values: NDArray[np.float64]) -> Integers:
    return np.rint(values * STEPS).astype(np.int64)
