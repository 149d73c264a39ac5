"""The gate: a paired test of a new version against the one in service, on the same held-out images.

It works from counts, which add up over clients. Before that, each client tests the labels of its own batch.
"""

import math
from collections.abc import Collection, Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from drod._utils.errors import listing
from drod.data.dataset import Integers, Mask
from drod.exchange.messages import GateRequest
from drod.exchange.payload import under
from drod.privacy.fixed_point import Arrays
from drod.runs.learner import Client

MARGIN = 2.0
"""The points of accuracy that a tier may lose, by default."""

NO_GATE = 100
"""The margin at which nothing is refused or held."""

FEWEST_IMAGES = 30
COLUMNS = 6
"""Of `paired_counts`."""

_Z = 1.96  # one-sided, at 97.5%
_Z_OF_DEBT = 2.58  # at 99.5%, since losses are counted from the luckiest version
# The share of its accuracy that a group of classes may lose at most, even to new classes.
_COLLAPSE = 0.5
# How many times as many mistakes a new class may cause as an old one does.
_NEW_CLASS_FACTOR = 2


# Labels are in doubt if the model gets no more of them right than this share of the way from chance to its
# usual accuracy, and if luck would do that less than once in so many times.
_DOUBTED_SHARE = 1 / 3
_ODDS_OF_DOUBT = 1000
# A class alone is doubted only in a batch of which the rest gets this share of the usual accuracy.
_USUAL_SHARE = 0.85
_MOST_EXPECTED = 0.9
_FEWEST_FOR_FALL = 3
_FEWEST_FOR_COLLAPSE = 5  # with fewer, `_compare_class` finds no loss clear
_CLASS = "the class "


class Comparison(BaseModel):
    """One tier's two versions on one group of images. Accuracies are in percent."""

    group: str
    images: int
    before: float
    after: float
    allowed: float
    """The loss in points that is tolerated."""
    is_worse: bool


class TierVerdict(BaseModel):
    outcome: Literal["passed", "refused", "too few images"]
    images: int
    comparisons: list[Comparison]


class Debt(BaseModel):
    """The held-out images that one tier has lost since its best version, among the classes that it knew."""

    images: int = 0
    """How many were counted last."""

    lost: int = 0
    by_class: dict[str, int] = {}

    def after(self, counts: Integers, classes: Sequence[str]) -> "Debt":
        """`counts` are a new version's `paired_counts`."""
        losses = (counts[:, 2] - counts[:, 3]).tolist()
        by_class = {
            name: self.by_class.get(name, 0) + loss for name, loss in zip(classes, losses, strict=True)
        }
        return Debt(
            images=max(self.images, int(counts[:, 0].sum())),
            lost=max(0, self.lost + sum(losses)),
            by_class={name: lost for name, lost in by_class.items() if lost > 0},
        )


class Doubt(NamedTuple):
    labels: list[int]
    agreed: int
    photos: int
    expected: float

    def describe(self, classes: Sequence[str], with_counts: bool) -> str:
        names = listing(sorted(classes[label][:100] for label in self.labels))
        share = f"{self.agreed:,} of {self.photos:,}" if with_counts else "few of the"
        return (
            f"The version in service agrees with {share} labels tested, of {names}, and usually gets "
            f"{self.expected:.0%} of such photos right."
        )


def paired_counts(labels: Integers, before: NDArray[np.float32], after: NDArray[np.float32]) -> Integers:
    """[old classes, COLUMNS], from the logits `before` [N, old classes] and `after` [N, all classes].

    For each class: the images; those right before; those lost and those gained if only old classes can be
    the answer; and those lost and gained if any can.
    """
    old = before.shape[1]
    was, among_old, among_all = (
        logits.argmax(axis=1) == labels for logits in (before, after[:, :old], after)
    )
    masks = (was | ~was, was, was & ~among_old, ~was & among_old, was & ~among_all, ~was & among_all)
    return np.stack([np.bincount(labels[mask], minlength=old) for mask in masks], axis=1)


def count_on_client(client: Client, is_new: Mask, request: GateRequest, models: Arrays) -> Arrays:
    """A client's reply to `request`. `is_new` marks the held-out images that are too new to count."""
    labels = client.held_out().labels
    rows = np.flatnonzero((labels < request.old_classes) & ~is_new)

    def logits(version: str, classes: int) -> NDArray[np.float32]:
        parts = client.logits(request.tier, classes, under(version, models))(rows)
        return np.concatenate([np.zeros((0, classes), np.float32), *(found for _, found in parts)])

    before = logits("before", request.old_classes)
    after = logits("after", request.classes)
    return {"counts": paired_counts(labels[rows], before, after)}


def are_possible(counts: Integers) -> bool:
    images = counts[:, :1]
    right = counts[:, 1:2]
    return bool(
        ((counts >= 0) & (counts <= images) & (images <= 10**9)).all()
        and (counts[:, 2::2] <= right).all()
        and (counts[:, 3::2] <= images - right).all()
    )


def is_clearly_worse(images: int, lost: int, gained: int, margin: float, z: float = _Z) -> bool:
    """Whether accuracy fell by more than `margin`, a share, by Tango's score test for paired proportions.

    With a margin of 0 it is McNemar's test.
    """
    if lost - gained <= images * margin:
        return False
    # The likeliest chance of a gain, if the loss were just the margin.
    linear = (2 * images - lost + gained) * margin - lost - gained
    chance = (math.sqrt(linear**2 + 8 * images * gained * margin * (1 - margin)) - linear) / (4 * images)
    return lost - gained - images * margin > z * math.sqrt(images * (2 * chance + margin * (1 - margin)))


def judge(
    counts: Integers,
    classes: Sequence[str],
    taught: Collection[int],
    new_classes: int,
    margin: float,
    debt: Debt | None = None,
) -> TierVerdict:
    """From one tier's total of `paired_counts`, for the old `classes`.

    `taught` are the update's classes, and `margin` is in points.
    """
    debt = debt or Debt()
    in_update = np.isin(np.arange(len(counts)), list(taught))
    every, own, others = (counts[rows].sum(axis=0).tolist() for rows in (slice(None), in_update, ~in_update))
    groups = [("old classes", every[:4], 0.0)]
    if own[0] and others[0]:
        groups.append(("old classes in this update", own[:4], 0.0))
        collapse = _COLLAPSE * others[1] / others[0]
        groups.append(("classes not in this update", others[:2] + others[4:], collapse))
    if new_classes and every[0]:
        cost = _cost_of_new_classes(every[0], every[1], len(counts), new_classes)
        groups.append(("old classes beside the new ones", every[:2] + every[4:], cost))
    comparisons = [_compare(name, part, margin / 100 + extra) for name, part, extra in groups if part[0]]
    if debt.lost and every[2] > every[3]:
        # The images of an absent client are not here to be lost.
        owed = _with_debt(every[:4], debt.lost * min(every[0], debt.images) // debt.images)
        comparisons.append(_compare("old classes, counting earlier losses", owed, margin / 100, _Z_OF_DEBT))
    for name, (images, right, _, _, lost, gained) in zip(classes, counts.tolist(), strict=True):
        owed = _with_debt([images, right, lost, gained], debt.by_class.get(name, 0))
        if lost > gained and owed[2] - gained >= max(_FEWEST_FOR_FALL, _COLLAPSE * owed[1]):
            comparisons.append(_compare_class(name, owed, margin / 100))
    if any(comparison.is_worse for comparison in comparisons):
        return TierVerdict(outcome="refused", images=every[0], comparisons=comparisons)
    is_enough = every[0] >= FEWEST_IMAGES
    return TierVerdict(
        outcome="passed" if is_enough else "too few images", images=every[0], comparisons=comparisons
    )


def lacks_images(counts: Integers, scored: Sequence[int]) -> bool:
    """Whether one tier's `paired_counts` are too few to judge it, or to see one of its classes collapse.

    `scored` are the images of each class on which the older version was scored.
    """
    images = counts[:, 0].tolist()
    pairs = zip(images, scored, strict=False)
    is_unseen = any(now == 0 and earlier >= _FEWEST_FOR_COLLAPSE for now, earlier in pairs)
    return is_unseen or sum(images) < FEWEST_IMAGES


def fallen_classes(verdicts: Sequence[TierVerdict]) -> list[str]:
    """Those that have lost half their accuracy in some tier, on images too few for that to be clear."""
    groups = (comparison.group for verdict in verdicts for comparison in verdict.comparisons)
    return sorted({group.removeprefix(_CLASS) for group in groups if group.startswith(_CLASS)})


def expected_accuracy(classes: Sequence[str], hits: Sequence[int], images: Sequence[int]) -> dict[str, float]:
    """A cautious share of each class that a model should get right. Empty if it was scored on nothing."""
    if not sum(images):
        return {}
    overall = sum(hits) / (sum(images) + 1)
    scored = zip_longest(classes, hits, images, fillvalue=0)
    return {
        str(name): min(_MOST_EXPECTED, (right + 1.5 * overall) / (count + 2)) for name, right, count in scored
    }


def doubt_labels(
    logits: NDArray[np.float32], labels: Integers, expected: NDArray[np.float64]
) -> Doubt | None:
    """Test `labels` [N] against a model's `logits` [N, classes], and its `expected` accuracy [classes].

    Photos of a new kind shift all their logits alike, so the answers also count with that shift taken out.
    Wrong labels agree with neither.
    """
    if not len(labels):
        return None
    agreements = (scores.argmax(axis=1) == labels for scores in (logits, logits - logits.mean(axis=0)))
    agrees = max(agreements, key=np.count_nonzero)
    chance = 1 / logits.shape[1]

    def doubt(photos: Mask, tests: int) -> Doubt | None:
        found = Doubt(
            np.unique(labels[photos]).tolist(),
            int(agrees[photos].sum()),
            int(photos.sum()),
            float(expected[labels[photos]].mean()),
        )
        share = found.agreed / found.photos
        if found.expected <= chance or share > chance + _DOUBTED_SHARE * (found.expected - chance):
            return None
        # Chernoff's bound on the chance of so few.
        return (
            found
            if found.photos * _divergence(share, found.expected) > math.log(_ODDS_OF_DOUBT * tests)
            else None
        )

    if whole := doubt(np.ones(len(labels), bool), tests=1):
        return whole
    present = np.unique(labels)
    is_doubted = np.isin(labels, [label for label in present if doubt(labels == label, len(present))])
    rest = ~is_doubted
    is_usual = rest.any() and agrees[rest].mean() >= _USUAL_SHARE * expected[labels[rest]].mean()
    return doubt(is_doubted, tests=1) if is_doubted.any() and is_usual else None


def refuses(verdicts: Sequence[TierVerdict]) -> bool:
    return any(verdict.outcome == "refused" for verdict in verdicts)


def explain(verdicts: Sequence[TierVerdict]) -> str:
    """A sentence or two on the verdicts of all the tiers."""
    worse = [
        (tier, comparison)
        for tier, verdict in enumerate(verdicts)
        for comparison in verdict.comparisons
        if comparison.is_worse
    ]
    if worse:
        tier, comparison = max(worse, key=lambda pair: pair[1].before - pair[1].after - pair[1].allowed)
        return (
            f"Tier {tier} fell from {comparison.before:.1f} to {comparison.after:.1f}% on "
            f"{comparison.images:,} held-out images of {comparison.group}, clearly more than the "
            f"{comparison.allowed:.1f} points allowed."
        )
    few = [
        f"tier {tier} ({verdict.images})"
        for tier, verdict in enumerate(verdicts)
        if verdict.outcome == "too few images"
    ]
    if not few:
        return "No tier is clearly worse."
    others = " No other tier is clearly worse." if len(few) < len(verdicts) else ""
    return f"Too few held-out images to judge {', '.join(few)}: that takes {FEWEST_IMAGES}.{others}"


def _with_debt(counts: Sequence[int], debt: int) -> list[int]:
    """The counts against the best earlier version, which got so many more images right."""
    images, right, lost, gained = counts
    debt = min(debt, images - right - gained)
    return [images, right + debt, lost + debt, gained]


def _divergence(share: float, expected: float) -> float:
    pairs = ((share, expected), (1 - share, 1 - expected))
    return sum(found * math.log(found / usual) for found, usual in pairs if found)


def _compare(group: str, counts: Sequence[int], allowed: float, z: float = _Z) -> Comparison:
    images, right, lost, gained = counts
    return Comparison(
        group=group,
        images=images,
        before=100 * right / images,
        after=100 * (right - lost + gained) / images,
        allowed=100 * allowed,
        is_worse=is_clearly_worse(images, lost, gained, allowed, z),
    )


def _compare_class(name: str, counts: Sequence[int], margin: float) -> Comparison:
    """By a binomial test of the images that were right, which has more power over a handful than Tango's."""
    images, right, lost, gained = counts
    comparison = _compare(_CLASS + name, counts, (_COLLAPSE + margin) * right / images)
    comparison.is_worse = lost - gained - (_COLLAPSE + margin) * right > _Z * math.sqrt(right) / 2
    return comparison


def _cost_of_new_classes(images: int, right: int, old: int, new: int) -> float:
    """The share of the images that an honest model may lose by having more classes to choose from.

    Each wrong class adds to the odds of a mistake. What the old ones add is known from the accuracy.
    """
    accuracy = (right + 1) / (images + 2)
    if old == 1:  # nothing could be mistaken so far
        return _COLLAPSE * accuracy
    odds = (1 - accuracy) / accuracy * (1 + _NEW_CLASS_FACTOR * new / (old - 1))
    return min(accuracy - 1 / (1 + odds), _COLLAPSE * accuracy)
