"""The arguments of a continual method's hooks: in a step, and at a task's end on client and server."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from drod.methods.clock import Classes
from drod.nn.engine import AnyKernels
from drod.nn.merge import Update
from drod.nn.model import GlobalModel, TierModel
from drod.nn.tensors import Tensors

# Not −∞, which would turn a product with 0 into NaN.
_MASKED = -1e9


@dataclass(frozen=True)
class Batch:
    """The new images of a step, followed by each replayed draw."""

    images: Tensor
    """Augmented and normalised, [N, 3, H, W]."""
    labels: Tensor
    parts: tuple[int, ...]
    """The size of the new part, then of each replayed part. Nothing is replayed from an empty buffer."""
    classes: Classes
    log_prior: Tensor
    """Added to logits under a cross-entropy, [classes]. Zero unless `train.prior_correction` is on."""
    stored_logits: Tensor | None = None
    """For a method that `stores_logits`, those of the replayed images. NaN for classes added since."""
    teacher_logits: Tensor | None = None
    """For a method that `distils`, from the second task on."""

    def part(self, index: int) -> slice:
        start = sum(self.parts[:index])
        return slice(start, start + self.parts[index])

    def cross_entropy(self, logits: Tensor, part: int | None = None, among: Tensor | None = None) -> Tensor:
        """The mean over the batch or one part. `logits` may be cut to a prefix; `among` masks the rest."""
        logits = logits + self.log_prior[: logits.shape[1]]
        if among is not None:
            logits = torch.where(among, logits, _MASKED)
        rows = slice(None) if part is None else self.part(part)
        return F.cross_entropy(logits[rows], self.labels[rows])


@dataclass(frozen=True)
class Examples:
    """Some of a client's images, read only when asked for."""

    labels: Tensor
    read: Callable[[np.ndarray], Tensor]
    """From positions in `labels` to normalised images [N, 3, H, W]."""

    def __len__(self) -> int:
        return len(self.labels)

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(self), size):
            yield self.read(np.arange(start, min(start + size, len(self)))), self.labels[start : start + size]


@dataclass(frozen=True)
class Visit:
    """What `Continual.answer` gets on a client, when the server calls `TaskEnd.ask`."""

    question: Tensors
    model: TierModel
    kernels: AnyKernels
    classes: Classes
    fresh: Examples
    """The client's training images of this task."""
    buffered: Examples
    held_out: Examples
    rng: np.random.Generator


@dataclass
class TaskEnd:
    """What `Continual.end_task` gets on the server. It may replace `model` and fill `companions`."""

    model: GlobalModel
    companions: dict[str, Tensors]
    """Sets of tensors shaped like the global weights. Each client gets its slice of them every round."""
    classes: Classes
    ask: Callable[[int | None, Tensors], Iterator[Update]]
    """Puts a question to every client that can run a tier, with that tier's uncorrected model; or, given
    None, to every client with its own tier's. An answer's weight is the client's number of examples."""
    record: dict[str, float]
    """Figures to log with the round."""
