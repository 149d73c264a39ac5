"""Fitting a rule to counts of answers."""

import numpy as np
import pytest

from drod.answers.calibration import (
    is_clearly_worse,
    lowest_threshold,
    meeting_aim,
    own_threshold,
    settle,
    with_scale,
    with_threshold,
)
from drod.answers.evidence import Evidence
from drod.answers.output import Outputs
from drod.answers.rule import Rule, bent
from drod.frozen.calibration import count_calibration, pooled
from drod.frozen.features import STEPS
from drod.frozen.head import Head
from drod.frozen.photos import BatchRecord
from drod.results.scoring import probability_bins

BARE = Rule(means=(127 * np.eye(5)).astype(np.int8))


def drawn(count, temperature=0.1, bend=0, seed=0):
    """Scores that are their own features, with labels from their probabilities at that scale."""
    rng = np.random.default_rng(seed)
    scores = rng.random((count, 5), np.float32) ** 2
    logits = -bent((scores.max(axis=1, keepdims=True) - scores) / temperature, bend)
    return Outputs(scores, scores), (logits + rng.gumbel(size=scores.shape)).argmax(axis=1)


def fitted(sample, aim=0.9):
    rule = with_scale(BARE, Evidence.of(BARE, *sample), aim, "training")
    return with_threshold(rule, Evidence.of(rule, *sample))


def bins(*groups):
    """Each group is a probability, its answers and the right ones."""
    probabilities = np.concatenate([[probability] * count for probability, count, _ in groups])
    return probability_bins(probabilities, np.concatenate([np.arange(n) < hits for _, n, hits in groups]))


@pytest.mark.parametrize(("temperature", "bend"), [(0.05, 0), (0.2, 0), (0.05, 16)])
def test_it_finds_the_scale_and_keeps_its_promises_on_new_images(temperature, bend):
    rule = fitted(drawn(8000, temperature, bend))
    assert rule.calibration.temperature == pytest.approx(temperature, rel=0.25)
    assert (rule.calibration.bend > 0) == (bend > 0)
    outputs, labels = drawn(8000, temperature, bend, seed=1)
    answers = rule.answers(outputs)
    is_right = answers.labels == labels
    assert is_right[answers.sure].mean() > 0.89
    assert 0.01 < answers.unknown[is_right].mean() < 0.05


def test_evidence_adds_up_over_clients():
    (scores, _), labels = sample = drawn(300)
    rule = fitted(sample)
    first, second = (Evidence.of(rule, Outputs(scores[s], scores[s]), labels[s]) for s in np.s_[:70, 70:])
    np.testing.assert_array_equal((first + second).counts, Evidence.of(rule, *sample).counts)
    assert (first.images, first.is_possible(), Evidence(-first.counts).is_possible()) == (70, True, False)


def test_too_few_images_leave_it_uncalibrated():
    assert [fitted(drawn(count)).checks for count in (29, 30)] == [False, True]


def test_the_threshold_rests_on_a_lower_bound():
    # With no mistake, Wilson's bound is n / (n + 1.64).
    assert [lowest_threshold(bins((0.995, n, n)), 0.95) for n in (31, 32)] == [None, 0.51]
    assert lowest_threshold(bins((0.995, 100, 99), (0.705, 20, 16)), 0.95) == 0.71  # though 115 of 120 is 96%


def test_a_head_that_guesses_is_never_sure():
    for seed in range(20):
        assert fitted((drawn(100, seed=seed)[0], np.arange(100) % 5)).calibration.threshold is None


def test_a_threshold_that_misses_its_aim_is_raised_or_dropped():
    assert meeting_aim(0.6, bins((0.905, 19, 19), (0.705, 1, 0)), 0.95) == 0.6
    assert meeting_aim(0.6, bins((0.905, 19, 19), (0.705, 2, 0)), 0.95) == 0.71
    assert meeting_aim(0.6, bins((0.905, 9, 9), (0.705, 2, 0)), 0.95) is None


def test_int8_gets_a_threshold_of_its_own():
    tier = BARE.with_calibration(threshold=0.6).calibration
    good = bins((0.905, 200, 200), (0.705, 100, 98))
    assert own_threshold(tier, good, good) == 0.6
    assert own_threshold(tier, good, bins((0.905, 200, 200), (0.705, 100, 87))) == 0.71
    assert own_threshold(tier, good, bins((0.905, 300, 286))) is None


@pytest.mark.parametrize(
    ("temperature", "images", "fitted_on", "reported"),
    [(0.045, 400, "training", 800), (0.12, 400, "half", 400), (0.12, 90, "held-out", 180)],
)
def test_held_out_images_take_over_only_from_a_rule_that_fails_on_them(
    temperature, images, fitted_on, reported
):
    halves = [drawn(images, temperature, seed=seed) for seed in (1, 2)]

    def look(rules):
        return {tier: tuple(Evidence.of(rule, *half) for half in halves) for tier, rule in rules.items()}

    proposed = fitted(drawn(3000, 0.05), aim=0.85)
    [(rule, evidence)] = settle([proposed], look({0: proposed}), look, 0.85)
    assert (rule.calibration.fitted_on, evidence.images) == (fitted_on, reported)
    sure, right, _ = evidence.known[round(100 * rule.calibration.threshold) :].sum(axis=0)
    assert right >= 0.85 * sure > 0


def test_a_tier_is_clearly_worse_at_two_standard_errors():
    def right_on(hits):
        scores = np.tile(np.float32([1, 0, 0, 0, 0]), (200, 1))
        return Evidence.of(BARE, Outputs(scores, scores), (np.arange(200) >= hits).astype(int))

    assert [is_clearly_worse(right_on(hits), right_on(110)) for hits in (89, 91, 140)] == [True, False, False]


def test_a_larger_frozen_head_borrows_answers_only_if_it_has_few_or_sites_differ():
    heads = {tier: Head(np.eye(6 - tier, 5, dtype=np.float32), np.zeros(5, np.float32)) for tier in (0, 1)}
    rules = [Rule(means=(127 * head.weights).astype(np.int8)) for head in heads.values()]

    def batch(count, temperature, width):
        (scores, _), labels = drawn(count, temperature)
        return BatchRecord(labels, np.pad(scores * STEPS, ((0, 0), (0, width - 5))).astype(np.int16), labels)

    def largest(own, trust):
        counts = count_calibration(heads, rules, [batch(own, 0.05, 6), batch(2000, 0.5, 5)])
        assert [[Evidence(one).images for one in tier] for tier in counts] == [[own, 2000], [own + 2000, 0]]
        return with_scale(rules[0], pooled(counts[0], trust), 0.9, "training").calibration

    assert (largest(1000, 1).images, largest(10, 1).images) == (1000, 100)
    assert largest(1000, 0.2).temperature > 2 * largest(1000, 1).temperature
