import numpy as np
import pytest
import torch
from tiny import Bench, same_tensors, shard

from drod.nn.engine import Workers
from drod.nn.preprocessing import normalise
from drod.results import metrics
from drod.trained.evaluation import ScoredSet, score


def test_the_figures_of_a_worked_matrix():
    matrix = [[80], [85, 70], [40, 72, 60]]
    assert metrics.mean(matrix[-1]) == pytest.approx(57.333, abs=1e-3)
    assert (metrics.forgetting(matrix), metrics.backward_transfer(matrix)) == (21.5, -19)
    assert metrics.mean(map(metrics.mean, matrix)) == pytest.approx(71.611, abs=1e-3)


def test_forgetting_counts_from_the_best_score_and_transfer_from_the_first():
    matrix = [[80], [90, 70], [50, 60, 75]]
    assert (metrics.forgetting(matrix), metrics.backward_transfer(matrix)) == (25, -20)


def test_a_single_task_has_no_forgetting():
    assert (metrics.forgetting([[80]]), metrics.backward_transfer([[80]])) == (None, None)


def test_predictions_are_among_the_classes_allowed():
    logits = np.array([[2, 1, 3, 0, 9, 0]], dtype=np.float32)
    assert [metrics.predict_among(logits, among)[0] for among in (range(4), range(2), range(6))] == [2, 0, 4]


def test_scores_do_not_depend_on_batches_or_order_and_change_no_state():
    bench, data = Bench({"model.width": 8}), shard(np.arange(64) % 6)
    request = bench.request(kind="recalibrate")
    bench.model.tiers[0].statistics.update(bench.client().handle(request, data, bench.empty_state)[0].tensors)
    before = {name: tensor.clone() for name, tensor in bench.model.to_tensors().items()}
    model, kernels = bench.model.tier_model(0), bench.runtime.kernels
    alone = torch.cat([model.logits(normalise(image[None]), kernels) for image in data.store])
    together = model.logits(normalise(data.store.flip(0)), kernels).flip(0)
    # Rounding moves a logit by up to 1e-5.
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-3)
    assert len(alone.argmax(dim=1).unique()) > 1

    tasks, rows = (
        [(0, 1, 2), (3, 4)],
        [np.flatnonzero(data.labels < 3), np.flatnonzero(np.isin(data.labels, (3, 4)))],
    )
    with Workers(bench.runtime) as workers:
        found = score(model, ScoredSet(data.store, data.labels, rows), tasks, kernels, workers)
    right = alone[:, :5].argmax(dim=1).numpy() == data.labels
    within = [
        task[0] + alone[task_rows][:, task].argmax(dim=1).numpy() == data.labels[task_rows]
        for task, task_rows in zip(tasks, rows, strict=True)
    ]
    assert found.class_il == pytest.approx([100 * right[task_rows].mean() for task_rows in rows])
    assert found.task_il == pytest.approx([100 * hits.mean() for hits in within])
    assert found.hits == [right[data.labels == label].sum() for label in range(5)]
    assert same_tensors(bench.model.to_tensors(), before)
