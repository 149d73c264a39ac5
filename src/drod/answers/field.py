"""Fits a rule to labelled photos from the field, which are all on one machine."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from drod.answers.calibration import Checked, with_scale, with_threshold
from drod.answers.evidence import SIZE, Evidence, Labelled, may_fit
from drod.answers.output import Outputs
from drod.answers.rule import Rule
from drod.data.dataset import Integers, Mask

# The logarithm of a class's scale has a normal prior of this precision.
_PRECISION = 4
_STEP = 0.05
# Keeps an answer of near certainty from outweighing all others.
_LEAST_VARIANCE = 0.02
_IMAGES_AT_ONCE = 1024


def fit_to_field(
    earlier: Rule, photos: Labelled, aim: float, rule_from: Callable[[NDArray[np.float32], Integers], Rule]
) -> Checked:
    """A tier's new rule, with the means of its `earlier` one. Failing those, `rule_from` takes some photos'.

    No photo has a say in what it is judged by. Its class's scale is from the others, and new means are from
    the other half of the photos.
    """
    outputs, labels, digests = photos
    rule = Rule(means=earlier.means, weights=earlier.weights)
    folds = [(rule, np.ones(len(labels), bool))]
    if earlier.means is None:
        rule = rule_from(outputs.features, labels)
        halves = (may_fit(digests), ~may_fit(digests))
        folds = [(rule_from(outputs.features[~own], labels[~own]), own) for own in halves]
    rule = with_scale(rule, _evidence(rule, folds, outputs, labels), aim, "field")
    scales, of_others = _class_scales(rule, outputs, labels)
    evidence = _evidence(rule, folds, outputs._replace(scores=outputs.scores * of_others[:, None]), labels)
    return Checked(replace(with_threshold(rule, evidence), class_scales=scales), evidence)


def _evidence(rule: Rule, folds: Sequence[tuple[Rule, Mask]], outputs: Outputs, labels: Integers) -> Evidence:
    """Under the calibration of `rule`, and for each fold's photos the means of that fold's rule."""
    total = Evidence(np.zeros(SIZE, np.int64))
    for of_fold, own in folds:
        for rows in np.array_split(np.flatnonzero(own), 1 + len(labels) // _IMAGES_AT_ONCE):
            some = Outputs(outputs.scores[rows], outputs.features[rows])
            total += Evidence.of(replace(of_fold, calibration=rule.calibration), some, labels[rows])
    return total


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
