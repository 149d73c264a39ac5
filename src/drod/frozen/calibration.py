"""A temperature and a threshold for each head, from counts of its answers on images that it has not seen."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from drod.data.dataset import Integers
from drod.frozen.head import Head
from drod.frozen.photos import BatchRecord
from drod.results.schema import Calibration
from drod.results.scoring import BINS, Score, at_least, bin_of, top_probability

TEMPERATURES = np.geomspace(1e-4, 1, 121)
FEWEST_IMAGES = 30

# Below this many images of its own, a head makes up the number with smaller heads' answers.
_AMPLE_IMAGES = 100
# Even a head that guesses often has its few likeliest answers right.
_FEWEST_SURE = 10
_DEFAULT_TEMPERATURE = 0.1
_NOTABLE_SHORTFALL = 0.02
_SCORES_AT_ONCE = 2**22


def counts_shape(tiers: int) -> tuple[int, ...]:
    return tiers, 2, len(TEMPERATURES), BINS, 2


def count_answers_by_temperature(
    heads: Mapping[int, Head], tiers: int, batches: Iterable[BatchRecord]
) -> Integers:
    """A client's reply: how the `heads` of some tiers answer the calibration images of `batches`.

    For each tier, it has the answers of that tier's head, and then those of the largest head that could be
    run in its place. Each is, for every temperature and bin of probability, the answers and the right ones.
    """
    counts = np.zeros(counts_shape(tiers), np.int64)
    for batch in batches:
        usable = {tier: head for tier, head in heads.items() if head.width <= batch.features.shape[1]}
        for tier, head in usable.items():
            counts[tier, 0] += (answers := _answers(head, batch))
            if tier == min(usable):
                counts[:tier, 1] += answers
    return counts


def calibrate(counts: Integers, trust: float, accuracy: float) -> Calibration:
    """From one tier's part of the clients' counts, and the `head.trust` in its largest encoder.

    Where sites differ, a tier's own clients say little about the others' images, so the smaller heads'
    answers on those count too. All heads score on the same scale.
    """
    own, others = counts[:, 0, :, 0].sum(axis=1).tolist()
    weight = min(1, max(1 - trust, (_AMPLE_IMAGES - own) / max(1, others)))
    used = own + others * (weight > 0)
    if used < FEWEST_IMAGES:
        return Calibration(calibrated=False, images=used, temperature=_DEFAULT_TEMPERATURE, threshold=None)
    bins = counts[0] + weight * counts[1]

    # The Brier score of the answers. Doubting each a little keeps a faultless sample from giving certainty.
    images = bins[..., 0]
    hits = bins[..., 1] * (used + 1) / (used + 2)
    probability = (np.arange(BINS) + 0.5) / BINS
    best = int((hits @ (1 - probability) ** 2 + (images - hits) @ probability**2).argmin())

    sure, right = at_least(bins[best]).T
    reached = np.flatnonzero((sure >= _FEWEST_SURE) & (right >= accuracy * sure - 1e-9))
    threshold = int(reached[0]) / BINS if len(reached) else None
    return Calibration(calibrated=True, images=used, temperature=TEMPERATURES[best], threshold=threshold)


def shortfall(fitted: Calibration, score: Score, accuracy: float) -> float | None:
    """The share of the sure answers in `score` that are right, if chance cannot put it so far below."""
    if fitted.threshold is None:
        return None
    sure, right, _ = at_least(np.array(score.by_probability))[round(fitted.threshold * BINS)].tolist()
    if sure < _FEWEST_SURE:
        return None
    # Both the threshold's images and the scored ones are samples.
    error = math.sqrt(accuracy * (1 - accuracy) * (1 / sure + 1 / fitted.images))
    return right / sure if right / sure < accuracy - max(3 * error, _NOTABLE_SHORTFALL) else None


def _answers(head: Head, batch: BatchRecord) -> Integers:
    """[temperatures, BINS, 2]. A class with only calibration images is left out: the head never met it."""
    kept = np.flatnonzero(np.isin(batch.labels, np.flatnonzero(head.weights.any(axis=0))))
    classes = len(head.bias)
    temperatures = TEMPERATURES.astype(np.float32)[:, None, None]
    first_bins = BINS * np.arange(len(TEMPERATURES))[:, None]
    counts = np.zeros((len(TEMPERATURES) * BINS, 2), np.int64)
    images_at_once = max(1, _SCORES_AT_ONCE // (len(TEMPERATURES) * classes))
    for start in range(0, len(kept), images_at_once):
        rows = kept[start : start + images_at_once]
        scores = head.logits(batch.features[rows])
        is_right = scores.argmax(axis=1) == batch.labels[rows]
        probabilities = top_probability((scores / temperatures).reshape(-1, classes))
        bins = first_bins + bin_of(probabilities).reshape(-1, len(rows))
        counts[:, 0] += np.bincount(bins.ravel(), minlength=len(counts))
        counts[:, 1] += np.bincount(bins[:, is_right].ravel(), minlength=len(counts))
    return counts.reshape(-1, BINS, 2)
