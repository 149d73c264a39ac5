"""Fits a rule to `Evidence`, and checks it against more.

Fitting takes two looks at the images: `with_scale` needs the first, and `with_threshold` a second, under the
rule that came of the first.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drod.answers.evidence import SCALES, Evidence
from drod.answers.rule import Rule
from drod.results.metrics import wilson_interval
from drod.results.schema import Calibration, FittedOn, Probabilities
from drod.results.scoring import BINS, at_least, calibration_error

FEWEST_IMAGES = 30

# Of a bound that holds nine times in ten.
_Z = 1.2816
_Z_OF_CLEAR = 2.5
# Above a half, which is the most that an unknown image gets in an export.
_LOWEST_BIN = BINS // 2 + 1
_FEWEST_SURE = 10
# Fewer held-out images cannot spare half of their number for a check.
_FEWEST_TO_HALVE = 200
# The limit on likeness lies a bin below this share of the right answers.
_UNLIKE_SHARE = 0.04
_MOST_UNKNOWN = 0.05
_NOTABLE_BIAS = 0.03

Halves = tuple[Evidence, Evidence]
"""Of the held-out images that may fit a rule, and of the others."""


class Checked(NamedTuple):
    rule: Rule
    evidence: Evidence
    """Of the images that the rule's figures are reported on."""


def with_scale(rule: Rule, evidence: Evidence, aim: float, fitted_on: FittedOn) -> Rule:
    """`rule` with the bend and temperature of the lowest Brier score, and a limit on likeness.

    Too few images leave it uncalibrated.
    """
    images = evidence.images
    if images < FEWEST_IMAGES:
        return rule.with_calibration(images=images, aim=aim)
    squares, of_right = evidence.by_scale.T
    # Doubting each right answer a little keeps a faultless sample from giving certainty.
    bend, temperature = SCALES[int((squares - 2 * of_right * (images + 1) / (images + 2)).argmin())]
    below = np.cumsum(evidence.by_likeness)
    first_kept = int(np.searchsorted(below, max(0, _UNLIKE_SHARE * (below[-1] + 1) - 1), side="right"))
    return rule.with_calibration(
        calibrated=True,
        images=images,
        temperature=temperature,
        bend=bend,
        # Above 0, which is the likeness to a class that has no mean.
        likeness=max(1, first_kept % BINS - 1) / BINS,
        threshold=None,
        aim=aim,
        fitted_on=fitted_on,
    )


def with_threshold(rule: Rule, evidence: Evidence) -> Rule:
    """`evidence` is under `rule`. With a single class, no probability could mark an unknown image."""
    if not rule.checks or rule.means is None or rule.means.shape[1] < 2:
        return rule
    return rule.with_calibration(threshold=lowest_threshold(evidence.known, rule.calibration.aim))


def lowest_threshold(by_probability: NDArray[np.float64], aim: float) -> float | None:
    """The lowest probability from which the lower confidence bound on the accuracy reaches `aim`."""
    sure, right, _ = at_least(by_probability).T.tolist()
    for place in range(_LOWEST_BIN, BINS):
        if sure[place] >= _FEWEST_SURE and wilson_interval(right[place], sure[place], _Z)[0] >= aim:
            return place / BINS
    return None


def meeting_aim(threshold: float | None, by_probability: NDArray[np.float64], aim: float) -> float | None:
    """`threshold` if those answers do not miss `aim` at it, or else a higher one at which they meet it."""
    if threshold is None:
        return None
    sure, right, _ = at_least(by_probability).T
    start = round(threshold * BINS)
    for place in range(start, BINS):
        if right[place] >= aim * sure[place] - 1e-9 and (place == start or sure[place] >= _FEWEST_SURE):
            return place / BINS
    return None


def own_threshold(
    fitted: Calibration, original: NDArray[np.float64], quantised: NDArray[np.float64]
) -> float | None:
    """For an int8 file, from its answers by probability and those of its tier on the same images.

    It is never below the tier's, which may rest on harder images. If these are too few to bound even the
    tier's accuracy, they can only refute a threshold.
    """
    own = lowest_threshold(quantised, fitted.aim) if lowest_threshold(original, fitted.aim) else 0
    if own is None or fitted.threshold is None:
        return None
    return meeting_aim(max(own, fitted.threshold), quantised, fitted.aim)


def holds(rule: Rule, evidence: Evidence) -> bool:
    """Whether `rule` is sure of something, and the images that did not fit it bear out all of it."""
    fitted = rule.calibration
    if (
        fitted.threshold is None
        or meeting_aim(fitted.threshold, evidence.known, fitted.aim) != fitted.threshold
    ):
        return False
    images, hits, expected = (evidence.known + evidence.unknown).sum(axis=0).tolist()
    by_chance = _Z_OF_CLEAR * math.sqrt(1 + hits * (images - hits) / max(1, images))
    is_biased = abs(expected - hits) > max(_NOTABLE_BIAS * images, by_chance)
    lost = at_least(evidence.unknown)[round(fitted.threshold * BINS), 0]
    return not is_biased and bool(lost <= _MOST_UNKNOWN * images)


def shortfall(rule: Rule, evidence: Evidence) -> float | None:
    """The share of the sure answers that are right, if chance cannot put it so far below the aim."""
    if (threshold := rule.calibration.threshold) is None:
        return None
    sure, right, _ = at_least(evidence.known)[round(threshold * BINS)].tolist()
    is_short = sure >= _FEWEST_SURE and wilson_interval(right, sure, _Z_OF_CLEAR)[1] < rule.calibration.aim
    return right / sure if is_short else None


def settle(
    rules: Sequence[Rule],
    first_look: Mapping[int, Halves],
    look_again: Callable[[Mapping[int, Rule]], Mapping[int, Halves]],
    aim: float,
) -> list[Checked]:
    """Each tier's final rule. One of `rules` that does not hold on the held-out images is fitted to those.

    `first_look` has the evidence under `rules`, and `look_again` gives that under others, both by tier.
    """
    refitted = {}
    for tier, rule in enumerate(rules):
        whole = first_look[tier][0] + first_look[tier][1]
        if whole.images >= FEWEST_IMAGES and not holds(rule, whole):
            is_halved = whole.images >= _FEWEST_TO_HALVE
            evidence = first_look[tier][0] if is_halved else whole
            refitted[tier] = with_scale(rule, evidence, aim, "half" if is_halved else "held-out")
    looks = {**first_look, **(look_again(refitted) if refitted else {})}

    settled = []
    for tier, proposed in enumerate(rules):
        rule = refitted.get(tier, proposed)
        fitting, checking = looks[tier]
        if rule.calibration.fitted_on != "half":
            fitting = checking = fitting + checking
        if tier in refitted:
            rule = with_threshold(rule, fitting)
        threshold = meeting_aim(rule.calibration.threshold, checking.known, aim)
        settled.append(Checked(rule.with_calibration(threshold=threshold), checking))
    return settled


def is_clearly_worse(own: Evidence, other: Evidence) -> bool:
    """Whether two tiers' accuracies differ by two standard errors, as if on independent images."""
    if min(own.images, other.images) < FEWEST_IMAGES:
        return False
    pooled = (own.hits + other.hits) / (own.images + other.images)
    error = math.sqrt(pooled * (1 - pooled) * (1 / own.images + 1 / other.images))
    return other.hits / other.images - own.hits / own.images > 2 * error


def probabilities_of(
    fitted: Calibration, known: NDArray[np.float64], unknown: NDArray[np.float64]
) -> Probabilities:
    """A rule's figures, from those tables of its `Evidence`."""
    counts = at_least(known)
    counts[0] += unknown.sum(axis=0)
    images, hits, _ = counts.astype(int).T.tolist()
    return Probabilities(
        **fitted.model_dump(),
        calibration_error=calibration_error(known + unknown),
        images_from=images,
        hits_from=hits,
        unknown=int(unknown[:, 0].sum()),
    )


def fit_warnings(rules: Sequence[Rule], first_tier: int = 0) -> list[str]:
    """Of the tiers that are never sure."""
    warnings = []
    for tier, rule in enumerate(rules, first_tier):
        fitted = rule.calibration
        if not rule.checks:
            warnings.append(
                f"The probabilities are uncalibrated, and no answer is sure: that takes {FEWEST_IMAGES} "
                "labelled images that the model did not learn from. Give some to drod calibrate."
            )
        elif fitted.threshold is None:
            warnings.append(
                f"No answer of tier {tier} counts as sure: {fitted.images:,} images show no threshold at "
                f"which {fitted.aim:.1%} are right. That aim is out of reach, unless more images show "
                "otherwise. drod calibrate takes those, or a lower aim with --sure-accuracy."
            )
    return list(dict.fromkeys(warnings))
