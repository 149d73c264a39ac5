"""Fits a rule to labelled photos from the field, which are all on one machine."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from drod.answers.calibration import Checked, with_scale, with_threshold
from drod.answers.evidence import SIZE, Evidence, Labelled, may_fit
from drod.answers.likeness import Means, class_means, unit
from drod.answers.rule import Outputs, Rule
from drod.data.dataset import Integers, Mask

# The logarithm of a class's scale has a normal prior of this precision.
_PRECISION = 4
_STEP = 0.05
# Keeps an answer of near certainty from outweighing all others.
_LEAST_VARIANCE = 0.02
_IMAGES_AT_ONCE = 1024


def fit_to_field(means: Means | None, photos: Labelled, blanks: Outputs, aim: float) -> Checked:
    """A tier's new rule, from its `means` and its outputs for `photos` and for the blank frames.

    No photo has a say in what it is judged by. Its class's scale is from the others. So are the means of a
    tier that has none, where each half of the photos is compared with the other half's.
    """
    outputs, labels, digests = photos
    every = np.ones(len(labels), bool)
    folds = [(means, every)] if means is not None else _crossed(photos, may_fit(digests), blanks)
    rule = Rule(means=_means_of(photos, every, blanks) if means is None else means)
    rule = with_scale(rule, _evidence(rule, folds, outputs, labels), aim, "field")
    scales, of_others = _class_scales(rule, outputs, labels)
    evidence = _evidence(rule, folds, outputs._replace(scores=outputs.scores * of_others[:, None]), labels)
    return Checked(replace(with_threshold(rule, evidence), class_scales=scales), evidence)


def _evidence(
    rule: Rule, folds: Sequence[tuple[Means, Mask]], outputs: Outputs, labels: Integers
) -> Evidence:
    total = Evidence(np.zeros(SIZE, np.int64))
    for means, own in folds:
        for rows in np.array_split(np.flatnonzero(own), 1 + len(labels) // _IMAGES_AT_ONCE):
            some = Outputs(outputs.scores[rows], outputs.features[rows])
            total += Evidence.of(replace(rule, means=means), some, labels[rows])
    return total


def _crossed(photos: Labelled, half: Mask, blanks: Outputs) -> list[tuple[Means, Mask]]:
    return [(_means_of(photos, ~own, blanks), own) for own in (half, ~half)]


def _means_of(photos: Labelled, which: Mask, blanks: Outputs) -> Means:
    scores, features = photos.outputs
    sums = np.zeros((scores.shape[1], features.shape[1]))
    np.add.at(sums, photos.labels[which], unit(features[which]))
    return class_means([sums], blanks.features)


def _class_scales(
    rule: Rule, outputs: Outputs, labels: Integers
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Each class's scale [classes], and for each photo that of its predicted class without the photo [N].

    In the field some classes stay reliable, and others get mixed up with a look-alike. A scale takes one
    Gauss-Newton step towards the accuracy of the answers that name its class.
    """
    scores, features = outputs
    answered = scores.argmax(axis=1)
    now, sharper = (
        rule.answers(Outputs(scores * np.float32(scale), features)).probabilities.max(axis=1)
        for scale in (1, np.exp(_STEP))
    )
    slopes = (sharper - now) / _STEP
    weights = slopes / (now * (1 - now) + _LEAST_VARIANCE)
    own = np.stack([weights * ((answered == labels) - now), weights * slopes], axis=1)
    totals = np.zeros((scores.shape[1], 2))
    np.add.at(totals, answered, own)

    def scale(sums: NDArray[np.float64]) -> NDArray[np.float32]:
        return np.asarray(np.exp(sums[:, 0] / (sums[:, 1] + _PRECISION)), np.float32)

    return scale(totals), scale(totals[answered] - own)
