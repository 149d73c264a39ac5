"""Each tier's rule as the training images suggest it, from heads that have not seen a fifth of them."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from drod.answers.evidence import SIZE, Evidence
from drod.answers.rule import UNCALIBRATED, Rule
from drod.data.dataset import Integers
from drod.frozen.head import Head
from drod.frozen.photos import BatchRecord

UNFITTED = UNCALIBRATED.model_copy(update={"temperature": 0.1, "bend": 0.0})
"""A ridge head's scores lie between about 0 and 1, which as logits would doubt every answer."""

# Below this many images of its own, a head makes up the number with smaller heads' answers.
_AMPLE_IMAGES = 100
_IMAGES_AT_ONCE = 1024


def count_calibration(
    heads: Mapping[int, Head], rules: Sequence[Rule], batches: Iterable[BatchRecord]
) -> Integers:
    """A client's reply, [tiers, 2, SIZE]: how some tiers' `heads` answer the calibration images of `batches`.

    For each tier, it has the `Evidence` of that tier's head. Then comes that of the largest head that could
    be run in its place, on the images that lack the tier's features.
    """
    counts = np.zeros((len(rules), 2, SIZE), np.int64)
    for batch in (batch for batch in batches if len(batch.labels)):
        usable = [tier for tier, head in heads.items() if head.width <= batch.width]
        for tier in usable:
            counts[tier, 0] += _evidence(heads[tier], rules[tier], batch)
        largest = min(usable, default=0)
        for tier, rule in enumerate(rules[:largest]):
            counts[tier, 1] += _evidence(heads[largest], Rule(rule.calibration, rules[largest].means), batch)
    return counts


def pooled(counts: Integers, trust: float) -> Evidence:
    """From one tier's part of the clients' counts, and the `ridge.trust` in its largest encoder.

    Where sites differ, a tier's own clients say little about the others' images, so the smaller heads'
    answers on those count too. All heads score on the same scale.
    """
    own, others = map(Evidence, counts)
    weight = min(1, max(1 - trust, (_AMPLE_IMAGES - own.images) / max(1, others.images)))
    return Evidence(own.counts + weight * others.counts)


def _evidence(head: Head, rule: Rule, batch: BatchRecord) -> Integers:
    """A class with only calibration images is left out: the head never met it."""
    kept = np.flatnonzero(np.isin(batch.labels, np.flatnonzero(head.weights.any(axis=0))))
    counts = np.zeros(SIZE, np.int64)
    for start in range(0, len(kept), _IMAGES_AT_ONCE):
        rows = kept[start : start + _IMAGES_AT_ONCE]
        counts += Evidence.of(rule, head.outputs(batch.features[rows]), batch.labels[rows]).counts
    return counts
