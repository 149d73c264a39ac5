import numpy as np
import pytest
from made_up import part, results, rows, tier

from drod.results.run_report import describe_run
from drod.results.scoring import calibration_error, count_answers, probability_bins

PROBABILITIES = np.array([[95, 4, 1], [4, 95, 1], [30, 65, 5], [20, 15, 65], [55, 25, 20]], np.float32) / 100
LABELS = np.array([0, 0, 0, 2, 1])


def test_counts_worked_by_hand():
    by_task, clients = [np.array([0, 1, 2, 4]), np.array([3])], ["dock", "dock", "gate", "", "gate"]
    counts = count_answers(
        lambda rows: [(rows, np.log(PROBABILITIES[rows]))], LABELS, by_task, [(0, 1), (2,)], clients
    )
    score = counts.score()
    assert (score.class_il, score.hits, score.images) == ([25, 100], [1, 0, 1], [3, 1, 1])
    assert score.confusions == [(0, 1, 2), (1, 0, 1)]
    assert score.by_client == {"dock": (2, 1), "gate": (2, 0)}
    bins = probability_bins(PROBABILITIES.max(axis=1), PROBABILITIES.argmax(axis=1) == LABELS)
    assert calibration_error(bins) == pytest.approx((0.9 + 0.3 + 0.55) / 5)
    assert counts.plus(counts, "cart").score().confusions == [(0, 1, 4), (1, 0, 2)]


@pytest.mark.parametrize("size", [1, 2, 100])
def test_overlapping_and_empty_tasks_are_counted_alike_in_batches_of_any_size(size):
    def logits_of(rows):
        batches = (rows[start : start + size] for start in range(0, len(rows), size))
        return ((batch, np.log(PROBABILITIES[batch])) for batch in batches)

    by_task = [np.array(rows, np.int64) for rows in ([0, 1, 2, 4], [], [3, 4], [0])]
    counts = count_answers(logits_of, LABELS, by_task, [(0, 1), (0,), (1, 2)])
    # Image 4 is taken for class 0, except in the third task, which lacks that class.
    assert counts.by_task.tolist() == [[4, 1, 1], [0, 0, 0], [2, 1, 2]]
    assert counts.by_class.tolist() == [[3, 1], [1, 0], [1, 1]]


def test_the_report_of_a_trained_run_shows_confusions_and_clients():
    mistakes = [
        {"label": "ant", "taken_for": "bee", "images": 1},
        {"label": "cat", "taken_for": "ant", "images": 2},
    ]
    clients = {"dock": {"images": 4, "hits": 3}, "gate": {"images": 10, "hits": 5}}
    tiers = [
        tier(confusions=mistakes[:1], by_client={"dock": clients["dock"]}, test_images=(7, 8, 9)),
        tier(0.25, confusions=mistakes[1:], by_client=clients, test_images=(7, 8, 9)),
    ]
    document = describe_run(results(tiers=tiers))
    assert rows(part(document, "confusions")) == [
        ["cat", "ant", "9", "–", "2"],
        ["ant", "bee", "7", "1", "–"],
    ]
    assert rows(part(document, "clients")) == [
        ["gate", "–", "10", "–", "50.0"],
        ["dock", "–", "4", "75.0", "75.0"],
    ]
    assert part(document, "sure") is part(describe_run(results()), "clients") is None
