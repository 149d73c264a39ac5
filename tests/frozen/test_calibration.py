import numpy as np
import pytest

from drod.frozen.calibration import calibrate, count_answers_by_temperature, shortfall
from drod.frozen.features import STEPS
from drod.frozen.head import Head
from drod.frozen.photos import BatchRecord
from drod.results.schema import Calibration
from drod.results.scoring import Score, probability_bins

IDENTITY = Head(np.eye(3, dtype=np.float32), np.zeros(3, np.float32))


def batch(count, temperature=0.2, width=3, seed=0):
    """Scores, as features, with labels that are drawn from their softmax at `temperature`."""
    rng = np.random.default_rng(seed)
    features = rng.integers(0, STEPS, (count, width)).astype(np.int16)
    labels = (features[:, :3] / STEPS / temperature + rng.gumbel(size=(count, 3))).argmax(axis=1)
    return BatchRecord(np.arange(count), features, labels)


def fitted(one, accuracy=0.9):
    return calibrate(count_answers_by_temperature({0: IDENTITY}, 1, [one])[0], 1, accuracy)


@pytest.mark.parametrize("temperature", [0.08, 0.2])
def test_it_finds_the_temperature_and_the_lowest_threshold(temperature):
    one = batch(6000, temperature)
    found = fitted(one)
    assert found.temperature == pytest.approx(temperature, rel=0.15)
    odds = np.exp(one.features / STEPS / found.temperature)
    top, right = odds.max(axis=1) / odds.sum(axis=1), odds.argmax(axis=1) == one.labels
    assert found.threshold == next(p / 100 for p in range(100) if right[top >= p / 100].mean() >= 0.9)


def test_too_few_images_leave_it_uncalibrated():
    few, enough = fitted(batch(29)), fitted(batch(30))
    assert (few.calibrated, few.images, few.threshold, enough.calibrated) == (False, 29, None, True)


def test_no_threshold_if_the_accuracy_is_never_reached():
    one = batch(200)
    found = fitted(one._replace(labels=one.features.argmin(axis=1)))
    assert (found.calibrated, found.threshold) == (True, None)


def test_a_head_that_guesses_is_never_sure():
    for seed in range(20):
        one = batch(100, seed=seed)
        assert fitted(one._replace(labels=np.arange(100) % 3)).threshold is None


@pytest.mark.parametrize(
    ("sure", "right", "expected"), [(400, 320, 0.8), (400, 368, None), (20, 17, None), (9, 0, None)]
)
def test_a_shortfall_is_one_that_chance_does_not_explain(sure, right, expected):
    probabilities = np.repeat([0.605, 0.595], [sure, 500])
    bins = probability_bins(probabilities, np.arange(sure + 500) < right)
    found = Calibration(calibrated=True, images=400, temperature=1, threshold=0.6)
    assert shortfall(found, Score([], [], [], [], by_probability=bins.tolist()), 0.95) == expected


def test_forty_right_answers_do_not_make_it_certain():
    labels = np.arange(40) % 3
    found = fitted(BatchRecord(labels, (np.eye(3)[labels] * STEPS).astype(np.int16), labels))
    assert 1 / (1 + 2 * np.exp(-1 / found.temperature)) == pytest.approx(41 / 42, abs=0.01)
    assert found.threshold == 0


def test_a_larger_head_borrows_answers_only_if_it_has_few_or_sites_differ():
    heads = {0: Head(np.eye(4, 3, dtype=np.float32), IDENTITY.bias), 1: IDENTITY}

    def largest(own, trust):
        counts = count_answers_by_temperature(heads, 2, [batch(own, 0.05, width=4), batch(2000, 0.5, seed=1)])
        assert counts[:, :, 0, :, 0].sum(axis=2).tolist() == [[own, 2000], [own + 2000, 0]]
        return calibrate(counts[0], trust, 0.9)

    assert (largest(1000, 1).images, largest(10, 1).images) == (1000, 2010)
    assert largest(1000, 0.2).temperature > 3 * largest(1000, 1).temperature
