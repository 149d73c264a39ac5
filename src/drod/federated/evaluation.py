"""Scores a tier on labelled images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from drod._utils.errors import DrodError
from drod.nn.engine import AnyKernels, Workers
from drod.nn.model import TierModel
from drod.nn.preprocessing import normalise
from drod.results.metrics import percent, predict_among

_PIXELS_PER_BATCH = 2**16


@dataclass(frozen=True)
class ScoredSet:
    images: Tensor
    """uint8 [N, S, S, 3]."""
    labels: NDArray[np.int64]
    by_task: Sequence[NDArray[np.int64]]
    """Each task's rows."""


@dataclass(frozen=True)
class Score:
    class_il: list[float | None]
    """For each task so far, choosing among all the classes seen."""
    task_il: list[float | None]
    """Choosing among the task's own classes."""
    hits: list[int]
    """Images of each class that were right, choosing among all the classes seen."""
    images: list[int]
    """Those of each class that were scored."""


@dataclass(frozen=True)
class Counts:
    """A score in a form that adds up over clients."""

    by_task: NDArray[np.int64]
    """[tasks, 3]: the images, those right among all the classes seen, and those right within the task."""
    by_class: NDArray[np.int64]
    """[classes seen, 2]: the images, and those right."""

    def score(self) -> Score:
        tasks, (images, hits) = self.by_task.tolist(), self.by_class.T.tolist()
        class_il = [percent(right, total) for total, right, _ in tasks]
        return Score(class_il, [percent(right, total) for total, _, right in tasks], hits, images)


def logits_in_batches(
    model: TierModel, images: Tensor, rows: NDArray[np.int64], kernels: AnyKernels, workers: Workers
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float32]]]:
    """Yields batches of `rows`, each with the logits [len(rows), classes] of those uint8 `images`."""
    # Folding here puts it on the main stream, which the workers wait for.
    device = next(iter(model.folded.values())).device

    @torch.no_grad()
    def run(batch: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        logits = model.logits(normalise(images[torch.from_numpy(batch)].to(device)), kernels).cpu().numpy()
        if not np.isfinite(logits).all():
            raise DrodError("Training has diverged: the model's outputs are not finite. Lower train.lr.")
        return batch, logits

    size = max(1, _PIXELS_PER_BATCH // images.shape[1] ** 2) * (16 if device.type == "cuda" else 1)
    return workers.map(run, (rows[start : start + size] for start in range(0, len(rows), size)))


def score(
    model: TierModel, scored: ScoredSet, tasks: Sequence[Sequence[int]], kernels: AnyKernels, workers: Workers
) -> Score:
    """Score on `tasks`, which are those that have been learned so far."""
    return count(model, scored, tasks, kernels, workers).score()


def count(
    model: TierModel, scored: ScoredSet, tasks: Sequence[Sequence[int]], kernels: AnyKernels, workers: Workers
) -> Counts:
    seen = sorted({label for classes in tasks for label in classes})
    is_scored, is_right = np.zeros((2, len(scored.labels)), dtype=bool)
    by_task = []
    for classes, rows in zip(tasks, scored.by_task, strict=False):
        right_within_task = 0
        for batch, logits in logits_in_batches(model, scored.images, rows, kernels, workers):
            is_right[batch] = predict_among(logits, seen) == scored.labels[batch]
            right_within_task += int((predict_among(logits, classes) == scored.labels[batch]).sum())
        is_scored[rows] = True
        by_task.append((len(rows), int(is_right[rows].sum()), right_within_task))
    by_class = [np.bincount(scored.labels[mask], minlength=len(seen)) for mask in (is_scored, is_right)]
    return Counts(np.array(by_task, np.int64), np.stack(by_class, axis=1))
