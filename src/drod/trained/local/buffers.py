"""Which images a replay buffer keeps. The policies work on row numbers, and never touch pixels."""

from typing import Any

import numpy as np
import torch

from drod._utils.errors import DrodError


class Reservoir:
    """Vitter's algorithm R: every image offered so far is equally likely to be held."""

    def __init__(self, capacity: int, held: np.ndarray, offers: int, room: int) -> None:
        """`offers` images were offered so far, and at most `room` more will be, which bounds the memory."""
        self._capacity = capacity
        self._slots = np.concatenate(
            [held, np.zeros(max(0, min(room, capacity - len(held))), dtype=np.int64)]
        )
        self._filled = len(held)
        self.offers = offers

    @property
    def held(self) -> np.ndarray:
        return self._slots[: self._filled]

    def offer(self, rows: np.ndarray, rng: np.random.Generator) -> None:
        appended = min(len(rows), len(self._slots) - self._filled)
        self._slots[self._filled : self._filled + appended] = rows[:appended]
        self._filled += appended
        slots = rng.integers(0, self.offers + 1 + np.arange(appended, len(rows)))
        admitted = slots < self._capacity
        self._slots[slots[admitted]] = rows[appended:][admitted]
        self.offers += len(rows)


def checked_choice(chosen: Any, images: int, slots: int) -> np.ndarray:
    """The result of `Continual.choose_buffer` as int64 positions. It may be an array, a tensor or a list."""
    rows = chosen.numpy(force=True) if isinstance(chosen, torch.Tensor) else np.asarray(chosen)
    if rows.shape == (0,) or (
        (rows.ndim, rows.dtype.kind in "iu") == (1, True)
        and len(np.unique(rows)) == len(rows) <= slots
        and 0 <= rows.min() <= rows.max() < images
    ):
        return rows.astype(np.int64)
    raise DrodError(
        f"choose_buffer must return at most {slots} different whole numbers, from 0 to {images - 1}."
    )


def balanced(labels: np.ndarray, capacity: int, rng: np.random.Generator) -> np.ndarray:
    """Positions of at most `capacity` random images, dealt to the classes in turn to fill every slot."""
    shuffled = rng.permutation(len(labels))
    by_class = np.argsort(labels[shuffled], kind="stable")
    sorted_labels = labels[shuffled][by_class]
    turn = np.empty(len(labels), dtype=np.int64)
    turn[by_class] = np.arange(len(labels)) - np.searchsorted(sorted_labels, sorted_labels)
    return np.sort(shuffled[np.argsort(turn, kind="stable")[:capacity]])
