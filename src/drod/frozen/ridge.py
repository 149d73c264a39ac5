"""From each tier's sums to each tier's linear head, by ridge regression. No image is needed.

Only a server solves, so no client may import this module: the install for devices has no SciPy.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

from drod._utils.errors import DrodError
from drod.frozen.head import Head
from drod.frozen.sums import Doubles, Sums

# The regression that fills in a block. The constant term is all but free.
_FILL_PENALTY = 1.0
_CONSTANT_PENALTY = 1e-2
# How fast a block loses weight as the images that lack it look different, or are of classes it never met.
_SHIFT_COST = 8.0
_UNMET_COST = 3.0
_BLOCK = 128
# Rounding errors grow with the images. Past so many for each unit of penalty, those of float32 outweigh it.
_MOST_FOR_FLOAT32 = 2**16

Matrix = NDArray[np.floating[Any]]


def solve_heads(
    by_tier: Sequence[Sums], penalty: float, dtype: type[np.floating[Any]] = np.float64
) -> list[Head]:
    """Each tier's head, from all the tiers' images. Both lists have the largest tier first.

    A head leaves out the encoders that no image has passed through, so it may be a smaller tier's.
    A `dtype` of float32 is faster, and is used only where it is precise enough.
    """
    if sum(sums.images for sums in by_tier) > _MOST_FOR_FLOAT32 * min(penalty, _FILL_PENALTY):
        dtype = np.float64
    classes = len(by_tier[0].counts)
    smallest = by_tier[-1].features
    largest = next((tier for tier, sums in enumerate(by_tier) if sums.images), None)
    if largest is None:
        return [Head(np.zeros((smallest, classes), np.float32), np.zeros(classes, np.float32))] * len(by_tier)
    by_tier = by_tier[largest:]
    present = np.flatnonzero(sum(sums.counts for sums in by_tier))
    moments = filled_in([_moments(sums, present, dtype) for sums in by_tier])
    solved = _ridge(moments, len(present), [sums.features for sums in by_tier], penalty)

    heads: list[Head] = []
    for tier, (weights, bias) in reversed(list(enumerate(solved))):
        # A class with no images is never the answer: some other class always scores above 0.
        head = Head(np.zeros((len(weights), classes), np.float32), np.full(classes, -1, np.float32))
        head.weights[:, present] = weights
        head.bias[present] = bias
        heads.insert(0, _blended(head, heads[0], trust(by_tier, tier)) if heads else head)
    return [heads[0]] * largest + heads


def filled_in(by_tier: list[Matrix]) -> Matrix:
    """Σ u uᵀ over all images, as if each had the largest tier's features. `by_tier` is used up.

    u is [1, one-hot label, features], and `by_tier` has each tier's own Σ u uᵀ, largest tier first. Going up
    from the smallest, a tier's new block is regressed on the rest of u, over the images that have it. The
    images that lack it get its prediction, and the residuals' covariance.
    """
    lacking = by_tier.pop()
    having = by_tier[:1]
    for own in by_tier[1:]:
        having.append(own + having[-1][: len(own), : len(own)])
    while by_tier:
        known = len(lacking)
        total = by_tier.pop()
        have = having.pop()
        if lacking[0, 0]:
            ratio = lacking[0, 0] / have[0, 0]
            penalties = np.full(known, _FILL_PENALTY, have.dtype)
            penalties[0] = _CONSTANT_PENALTY
            factor = _cholesky(have[:known, :known].copy(), penalties)
            half = _solve(factor, have[:known, known:])
            fit = _solve(factor, half, transposed=True)
            cross = lacking @ fit
            # fitᵀ cross, and `ratio` times the residuals' scatter: have − halfᵀ half − fitᵀ penalties fit.
            total[known:, known:] += ratio * (have[known:, known:] - half.T @ half) + fit.T @ (
                cross - ratio * penalties[:, None] * fit
            )
            total[:known, :known] += lacking
            total[:known, known:] += cross
            total[known:, :known] += cross.T
        lacking = total
    return lacking


def trust(by_tier: Sequence[Sums], tier: int) -> float:
    """The weight of a tier's own head against the next smaller tier's, from 0 to 1.

    Filling in assumes that the images which lack a block are like those which have it. No image can test the
    block itself, but all have a label and the smallest tier's features, which show how far that is from true.
    """
    if not any(sums.images for sums in by_tier[tier + 1 :]):
        return 1.0
    width = by_tier[-1].features
    having, lacking = (
        sum((sums.prefix(width) for sums in group[1:]), group[0].prefix(width))
        for group in (by_tier[: tier + 1], by_tier[tier + 1 :])
    )
    of_unmet_classes = float(lacking.counts[having.counts == 0].sum())
    doubt = _SHIFT_COST * shift(having, lacking) * lacking.images + _UNMET_COST * of_unmet_classes
    return 1 / (1 + doubt / (having.images + lacking.images))


def shift(first: Sums, second: Sums) -> float:
    """The squared distance between a class's means in two groups, over the variance within a class.

    It is a mean over the classes that both have, less what chance explains, so like groups give about 0.
    """
    shared = (first.counts > 0) & (second.counts > 0)
    scatter = 0.0
    freedom = 0
    for sums in (first, second):
        has = sums.counts > 0
        scatter += sums.trace() - float((sums.class_sums[has] ** 2).sum(axis=1) @ (1 / sums.counts[has]))
        freedom += sums.images - int(has.sum())
    if not (shared.any() and freedom and scatter > 0):
        return 0.0
    means = [sums.class_sums[shared] / sums.counts[shared, None] for sums in (first, second)]
    weights = 1 / (1 / first.counts[shared] + 1 / second.counts[shared])
    distances = ((means[0] - means[1]) ** 2).sum(axis=1) / (scatter / freedom)
    return max(0.0, float((weights @ distances - len(weights)) / weights.sum()))


def _blended(own: Head, smaller: Head, weight: float) -> Head:
    weights = weight * own.weights
    weights[: smaller.width] += (1 - weight) * smaller.weights
    return Head(weights, weight * own.bias + (1 - weight) * smaller.bias)


def _ridge(
    moments: Matrix, classes: int, widths: Sequence[int], penalty: float
) -> list[tuple[Matrix, Matrix]]:
    """The weights and bias for each of `widths`. A class's target is √(the mean count ÷ its count).

    With targets of 1, rare classes are seldom the answer. Without the root, they are far too often.
    """
    start = 1 + classes
    images = moments[0, 0]
    counts = moments[0, 1:start]
    mean = moments[0, start:] / images
    target_sums = np.sqrt(counts * images / classes)
    cross = (moments[start:, 1:start] / counts - mean[:, None]) * target_sums
    gram = moments[start:, start:].copy()
    for row in range(0, len(gram), _BLOCK):  # in strips, to need no third square matrix
        gram[row : row + _BLOCK] -= np.outer(images * mean[row : row + _BLOCK], mean)
    factor = _cholesky(gram, penalty)
    half = _solve(factor, cross)

    # A smaller tier's Gram matrix is a corner of a larger one's, and so is its factor.
    # Zeros below `width` leave the rest of the factor out, without a copy of the corner.
    solved = []
    for width in widths:
        right = half.copy()
        right[width:] = 0
        weights = _solve(factor, right, transposed=True)[:width]
        solved.append((weights, target_sums / images - mean[:width] @ weights))
    return solved


def _moments(sums: Sums, present: NDArray[np.intp], dtype: type[np.floating[Any]]) -> Matrix:
    """Σ u uᵀ for u = [1, the label one-hot among `present`, features]."""
    start = 1 + len(present)
    moments = np.zeros((start + sums.features,) * 2, dtype)
    counts: Doubles = sums.counts[present]
    moments[0, 0] = counts.sum()
    moments[1:start, 0] = counts
    moments[1:start, 1:start] = np.diag(counts)
    moments[start:, 0] = sums.class_sums.sum(axis=0)
    moments[start:, 1:start] = sums.class_sums[present].T
    for row in range(sums.features):
        first = row * (row + 1) // 2
        moments[start + row, start : start + row + 1] = sums.triangle[first : first + row + 1]
    for row in range(0, len(moments), _BLOCK):  # mirrored in strips, which stay in the processor's cache
        end = row + _BLOCK
        moments[row:end, row:end] += np.tril(moments[row:end, row:end], -1).T
        moments[row:end, end:] = moments[end:, row:end].T
    return moments


def _cholesky(matrix: Matrix, diagonal: float | Matrix) -> Matrix:
    """The lower Cholesky factor of the symmetric `matrix` plus `diagonal`. It takes `matrix`'s memory."""
    matrix[np.diag_indices(len(matrix))] += diagonal
    try:  # LAPACK works in place only by columns, which the transpose has
        factor: Matrix = scipy.linalg.cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
    except np.linalg.LinAlgError as error:
        raise DrodError(
            "No head fits these sums. Raise model.penalty; or, in a fleet, look for a faulty client."
        ) from error
    return factor


def _solve(factor: Matrix, right: Matrix, transposed: bool = False) -> Matrix:
    """Solve `factor` x = `right`, or `factor`ᵀ x = `right`, for a lower triangular `factor`."""
    solved: Matrix = scipy.linalg.solve_triangular(
        factor, right, trans="T" if transposed else "N", lower=True, check_finite=False
    )
    return solved
