import numpy as np
import pytest
from hypothesis import given, strategies as st

from drod.frozen.features import STEPS
from drod.frozen.ridge import shift, solve_heads, trust
from drod.frozen.sums import Sums


def sample(count, width, classes=4, seed=0, offset=0.0):
    """Features with a mean for each class, in whole steps, and their labels."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % classes
    means = np.random.default_rng(99).normal(size=(classes, width))
    x = (means[labels] + rng.normal(size=(count, width)) + offset) / (6 + width**0.5)
    return np.rint(x * STEPS).astype(np.int16), labels


def ridge(x, labels, penalty, noise=None):
    """By least squares on the rows themselves. The rows of `noise` add to the Gram matrix alone."""
    counts = np.bincount(labels)
    targets = np.eye(len(counts))[labels] * np.sqrt(counts.mean() / counts)
    extra = np.vstack([np.sqrt(penalty) * np.eye(x.shape[1]), *([] if noise is None else [noise])])
    design = np.block([[x, np.ones((len(x), 1))], [extra, np.zeros((len(extra), 1))]])
    return np.linalg.lstsq(design, np.pad(targets, ((0, len(extra)), (0, 0))), rcond=None)[0]


def stacked(head):
    return np.vstack([head.weights, head.bias])


def test_sums_worked_by_hand():
    sums = Sums.of(np.array([[2, 0], [1, 1], [0, -2]], np.int16) * (STEPS // 2), np.array([0, 2, 0]), 3)
    assert sums.counts.tolist() == [2, 0, 1]
    assert sums.class_sums.tolist() == [[1, -1], [0, 0], [0.5, 0.5]]
    assert sums.triangle.tolist() == [1.25, 0.25, 1.25]
    assert (sums.images, sums.trace(), sums.prefix(1).triangle.tolist()) == (3, 2.5, [1.25])


@given(st.integers(0, 999), st.integers(1, 300), st.lists(st.integers(0, 40), max_size=5))
def test_sums_are_exactly_the_same_in_any_order_and_any_parts(seed, width, cuts):
    features, labels = sample(40, width, seed=seed)
    total = Sums.zeros(4, width)
    for rows in np.split(np.random.default_rng(seed).permutation(40), sorted(cuts)):
        total += Sums.of(features[rows], labels[rows], 4)
    np.testing.assert_equal(vars(total), vars(Sums.of(features, labels, 4)))
    exact = features.astype(np.int64).T @ features.astype(np.int64)
    np.testing.assert_equal(total.triangle * STEPS**2, exact[np.tril_indices(width)])


@pytest.mark.parametrize(("count", "width", "penalty"), [(50, 5, 1), (23, 300, 0.1), (401, 129, 30)])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_one_tier_is_ridge_regression_on_the_pooled_features(count, width, penalty, dtype):
    features, labels = sample(count, width)
    (head,) = solve_heads([Sums.of(features, labels, 4)], penalty, dtype)
    expected = ridge(features / STEPS, labels, penalty)
    np.testing.assert_allclose(stacked(head), expected, atol=1e-5 if dtype is np.float64 else 1e-3)
    np.testing.assert_allclose(
        head.logits(features), features / STEPS @ expected[:-1] + expected[-1], atol=1e-4
    )


@pytest.mark.parametrize(("copies", "penalty"), [(200, 1e-3), (10_000, 1)])
def test_many_images_or_a_small_penalty_do_not_spoil_a_fast_solution(copies, penalty):
    few, labels = sample(300, 8, offset=3)
    features = np.tile(few, 8) // 3  # alike, and of low rank, as real features are
    parts = (Sums.of(features[:150], labels[:150], 4), Sums.of(features[150:, :32], labels[150:], 4))
    by_tier = [Sums(*(copies * array for array in vars(sums).values())) for sums in parts]
    fast, precise = (solve_heads(by_tier, penalty, dtype)[0] for dtype in (np.float32, np.float64))
    np.testing.assert_allclose(fast.logits(features), precise.logits(features), atol=1e-3)


def test_filling_in_from_sums_equals_filling_in_each_image():
    features, labels = sample(300, 160)
    x, widths, tier_of = features / STEPS, (160, 140, 7), np.repeat([0, 1, 2], [60, 100, 140])
    by_tier = [Sums.of(features[tier_of == t, :w], labels[tier_of == t], 4) for t, w in enumerate(widths)]

    noise = np.zeros((0, 160))
    for tier in (1, 0):
        has, known, block = tier_of <= tier, widths[tier + 1], slice(widths[tier + 1], widths[tier])
        u = np.hstack([np.ones((300, 1)), np.eye(4)[labels], x[:, :known]])
        fit = np.linalg.solve(
            u[has].T @ u[has] + np.diag([0.01] + [1] * (4 + known)), u[has].T @ x[has, block]
        )
        x[~has, block], noise[:, block] = u[~has] @ fit, noise[:, :known] @ fit[5:]
        residuals = np.zeros((has.sum(), 160))
        residuals[:, block] = (x[has, block] - u[has] @ fit) * np.sqrt((~has).sum() / has.sum())
        noise = np.vstack([noise, residuals])

    heads, smaller = solve_heads(by_tier, 2), np.zeros((1, 4))
    for tier in (2, 1, 0):
        own, weight = ridge(x[:, : widths[tier]], labels, 2, noise[:, : widths[tier]]), trust(by_tier, tier)
        padded = np.insert(smaller, [-1] * (len(own) - len(smaller)), 0, axis=0)
        smaller = weight * own + (1 - weight) * padded
        np.testing.assert_allclose(stacked(heads[tier]), smaller, atol=1e-5)


def test_a_large_tier_learns_a_class_that_only_small_clients_hold():
    features, labels = sample(400, 30)
    large = (labels < 3) & (np.arange(400) < 200)
    by_tier = [Sums.of(features[large], labels[large], 4), Sums.of(features[~large, :20], labels[~large], 4)]
    unseen, truth = sample(400, 30, seed=1)
    answers = solve_heads(by_tier, 1)[0].logits(unseen).argmax(axis=1)
    assert (answers == truth)[truth == 3].mean() > 0.7


def test_a_rare_class_is_learnt_without_swamping_the_common_ones():
    features, labels = sample(800, 60)
    kept = (labels < 3) | (np.arange(800) < 12)
    (head,) = solve_heads([Sums.of(features[kept], labels[kept], 4)], 1)
    unseen, truth = sample(800, 60, seed=1)
    right = head.logits(unseen).argmax(axis=1) == truth
    assert right[truth < 3].mean() > 0.97
    assert right[truth == 3].mean() > 0.7


def test_shift_is_the_distance_between_sites_over_the_variance_within_a_class():
    here, alike, other = (
        Sums.of(*sample(2000, 20, seed=s, offset=o), 4) for s, o in ((0, 0), (1, 0), (2, 0.5))
    )
    assert shift(here, alike) < 0.005
    assert shift(here, other) == pytest.approx(0.5**2, abs=0.03)
    assert trust([here, alike], 0) > 0.98
    assert trust([here, other], 0) == pytest.approx(1 / (1 + 8 * shift(here, other) / 2))


def test_trust_falls_with_the_share_of_classes_that_a_tier_never_met():
    features, labels = sample(80, 5)
    by_tier = [Sums.of(features[own], labels[own], 4) for own in (labels == 0, labels > 0)]
    assert (trust(by_tier, 0), trust(by_tier, 1)) == (1 / (1 + 3 * 0.75), 1)


def test_tiers_and_classes_without_images():
    features, labels = sample(40, 8)
    middle = Sums.of(features, labels, 5)
    heads = solve_heads([Sums.zeros(5, 12), middle, Sums.zeros(5, 3)], 1)
    assert [head.width for head in heads] == [8, 8, 3]
    np.testing.assert_allclose(stacked(heads[0])[:, :4], ridge(features / STEPS, labels, 1), atol=1e-5)
    assert 4 not in heads[0].logits(sample(500, 8, seed=3, offset=-1)[0]).argmax(axis=1)
    assert [head.width for head in solve_heads([Sums.zeros(5, 12), Sums.zeros(5, 3)], 1)] == [3, 3]
