"""What a client has: the state that it keeps between rounds, and its images of the current task."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from drod.methods.continual import Examples
from drod.nn.preprocessing import normalise
from drod.nn.tensors import Tensors, prefixed, under

# Indexing makes a copy on the way, which for a whole buffer would be as large again.
_BYTES_PER_COPY = 2**22


@dataclass(frozen=True)
class ClientState:
    """Never changed in place, so that a request can be repeated, and a checkpoint taken at any time."""

    images: Tensor
    """The replay buffer's own pixels, unaugmented: uint8 [filled slots, S, S, 3]."""
    labels: Tensor
    owned: Tensor
    """Whether the client has ever trained on each class, [classes]."""
    logits: Tensor | None = None
    """[filled slots, classes], for a method that stores them."""
    offers: int = 0
    """Images offered to the reservoir so far."""
    offered_task: int = -1
    """The last task whose images were offered to the buffer."""
    kept: Tensors = field(default_factory=dict)
    """What client rules keep, named as in `Extras`."""

    @classmethod
    def empty(cls, image_size: int, classes: int, device: torch.device) -> Self:
        return cls(
            images=torch.empty(0, image_size, image_size, 3, dtype=torch.uint8, device=device),
            labels=torch.empty(0, dtype=torch.int64, device=device),
            owned=torch.zeros(classes, dtype=torch.bool, device=device),
        )

    def to_tensors(self) -> Tensors:
        tensors = {"images": self.images, "labels": self.labels, "owned": self.owned}
        tensors["counters"] = torch.tensor([self.offers, self.offered_task])
        tensors |= prefixed("kept", self.kept)
        return tensors if self.logits is None else tensors | {"logits": self.logits}

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        offers, offered_task = tensors["counters"].tolist()
        images = tensors["images"]
        labels = tensors["labels"]
        owned = tensors["owned"]
        return cls(images, labels, owned, tensors.get("logits"), offers, offered_task, under("kept", tensors))


@dataclass(frozen=True)
class Shard:
    """One client's images of one task, as rows of a larger store that is not copied."""

    store: Tensor
    """uint8 [any number, S, S, 3]."""
    rows: np.ndarray
    labels: np.ndarray
    """One for each of `rows`."""


class LocalData:
    """Rows below `buffered` are the buffer's slots, and the rest are the task's images."""

    def __init__(self, state: ClientState, shard: Shard) -> None:
        self._buffer = state.images
        self._shard = shard
        self.device = state.images.device
        self.buffered = len(state.labels)
        self.labels = np.concatenate([state.labels.cpu().numpy(), shard.labels])

    def pixels(self, rows: np.ndarray) -> Tensor:
        """uint8 [len(rows), S, S, 3]."""
        store = self._shard.store
        pixels = self._buffer.new_empty(len(rows), *store.shape[1:])
        size = max(1, _BYTES_PER_COPY // math.prod(store.shape[1:]))
        for start in range(0, len(rows), size):
            some = rows[start : start + size]
            target = pixels[start : start + size]
            is_fresh = some >= self.buffered
            fresh = store[torch.from_numpy(self._shard.rows[some[is_fresh] - self.buffered])]
            target[self.upload(np.flatnonzero(is_fresh))] = fresh.to(self.device)
            target[self.upload(np.flatnonzero(~is_fresh))] = self._buffer[self.upload(some[~is_fresh])]
        return pixels

    def examples(self, rows: np.ndarray) -> Examples:
        return Examples(
            self.upload(self.labels[rows]), lambda positions: normalise(self.pixels(rows[positions]))
        )

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)
