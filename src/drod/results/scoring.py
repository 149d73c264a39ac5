"""From a model's logits on labelled images to counts, which add up over clients, and to scores."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drod.results.metrics import percent, predict_among

BINS = 100
"""Probabilities are counted in so many equal bins."""
MOST_CONFUSIONS = 10_000
"""A client reports no more kinds than these, the commonest."""
NEVER = -1e9
"""A bias that keeps a class from being the answer, and its logit finite."""

Integers = NDArray[np.int64]
Logits = Callable[[Integers], Iterable[tuple[Integers, NDArray[np.float32]]]]
"""Takes rows of the scored images, and yields them in order, some at a time, with logits [some, classes]."""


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
    confusions: list[tuple[int, int, int]] = field(default_factory=list)
    """A true class, the class that it was taken for, and how often. The commonest first."""
    by_client: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The images and the hits of each client that scored images name."""


@dataclass(frozen=True)
class Counts:
    """A score in a form that adds up over clients."""

    by_task: Integers
    """[tasks, 3]: the images, those right among all the classes seen, and those right within the task."""
    by_class: Integers
    """[classes seen, 2]: the images, and those right."""
    confusions: Integers = field(default_factory=lambda: np.zeros((0, 3), np.int64))
    """[kinds, 3]: a true class, the class that it was taken for, and how often."""
    by_client: dict[str, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def zeros(cls, tasks: int, classes: int) -> "Counts":
        return cls(np.zeros((tasks, 3), np.int64), np.zeros((classes, 2), np.int64))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> "Counts":
        return cls(arrays["by_task"], arrays["by_class"], arrays["confusions"])

    def plus(self, other: "Counts", clients: Sequence[str]) -> "Counts":
        """With the counts of more `clients`. Those of a single client are kept under its name too."""
        images, hits = other.by_class.sum(axis=0).tolist()
        return Counts(
            self.by_task + other.by_task,
            self.by_class + other.by_class,
            np.concatenate([self.confusions, other.confusions]),
            self.by_client | ({clients[0]: (images, hits)} if images and len(clients) == 1 else {}),
        )

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """What a client sends."""
        return {name: array for name, array in vars(self).items() if name != "by_client"}

    def score(self) -> Score:
        tasks, (images, hits) = self.by_task.tolist(), self.by_class.T.tolist()
        return Score(
            class_il=[percent(right, total) for total, right, _ in tasks],
            task_il=[percent(right, total) for total, _, right in tasks],
            hits=hits,
            images=images,
            confusions=_commonest(self.confusions.tolist()),
            by_client=self.by_client,
        )


def count_answers(
    logits_of: Logits,
    labels: Integers,
    by_task: Sequence[Integers],
    tasks: Sequence[Sequence[int]],
    clients: Sequence[str] = (),
) -> Counts:
    """Score on `tasks`, those learned so far. `clients` has a name or "" for each image, or is empty."""
    seen = sorted({label for classes in tasks for label in classes})
    in_task = np.array([np.isin(seen, classes) for classes in tasks])
    # All tasks' rows go through the model together, since a small task would leave its batch nearly empty.
    own_rows = by_task[: len(tasks)]
    rows = np.concatenate(own_rows)
    task_of = np.repeat(np.arange(len(own_rows)), [len(own) for own in own_rows])
    answers = np.full(len(labels), -1)
    within_task, done = np.empty_like(rows), 0
    for batch, logits in logits_of(rows):
        places, done = slice(done, done + len(batch)), done + len(batch)
        answers[batch] = predict_among(logits, seen)
        among_own = np.where(in_task[task_of[places]], logits[:, seen], -np.inf)
        within_task[places] = np.take(seen, among_own.argmax(axis=1))
    counted = (task_of, task_of[answers[rows] == labels[rows]], task_of[within_task == labels[rows]])

    scored, right = answers >= 0, answers == labels
    wrong = scored & ~right
    mistakes = zip(labels[wrong].tolist(), answers[wrong].tolist(), strict=True)
    images, hits = (
        Counter(np.array(clients)[mask].tolist() if len(clients) else ()) for mask in (scored, right)
    )
    return Counts(
        np.stack([np.bincount(some, minlength=len(own_rows)) for some in counted], axis=1),
        np.stack([np.bincount(labels[mask], minlength=len(seen)) for mask in (scored, right)], axis=1),
        np.array(_commonest((*pair, 1) for pair in mistakes), np.int64).reshape(-1, 3),
        {name: (images[name], hits[name]) for name in images if name},
    )


def bin_of(probabilities: NDArray[np.float64]) -> Integers:
    return np.minimum((probabilities * BINS).astype(np.int64), BINS - 1)


def probability_bins(probabilities: NDArray[np.float64], right: NDArray[np.bool_]) -> NDArray[np.float64]:
    """[BINS, 3] of some answers [N], by probability: the images, those right, and the probabilities' sum."""
    bins = bin_of(probabilities)
    columns = (np.ones(len(bins)), right, probabilities)
    return np.stack([np.bincount(bins, column, BINS) for column in columns], axis=1, dtype=np.float64)


def calibration_error(by_probability: NDArray[np.float64]) -> float | None:
    """The expected calibration error, from 0 to 1, over ten equal bins (Naeini et al., 2015)."""
    images, hits, expected = by_probability.reshape(10, -1, 3).sum(axis=1).T
    return float(np.abs(hits - expected).sum() / images.sum()) if images.any() else None


def at_least(by_probability: NDArray[np.float64]) -> NDArray[np.float64]:
    """[BINS, 3]: row b adds up the answers whose probability is b / BINS or more."""
    return np.cumsum(by_probability[::-1], axis=0)[::-1]


def _commonest(confusions: Iterable[Sequence[int]]) -> list[tuple[int, int, int]]:
    total: Counter[tuple[int, int]] = Counter()
    for true, taken_for, count in confusions:
        total[true, taken_for] += count
    ranked = sorted(total, key=lambda pair: (-total[pair], pair))[:MOST_CONFUSIONS]
    return [(*pair, total[pair]) for pair in ranked]
