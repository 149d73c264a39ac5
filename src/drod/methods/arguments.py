"""What methods' hooks are handed: in a step, and at a task's end on client and server."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from drod.methods.clock import Classes
from drod.methods.named import check_like
from drod.nn.engine import AnyKernels
from drod.nn.merge import Update
from drod.nn.model import GlobalModel, TierModel
from drod.nn.tensors import Tensors

# Not −∞, which would turn a product with 0 into NaN.
_MASKED = -1e9
_READ_BATCH = 128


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
    teacher_features: Tensor | None = None
    """Wherever there is a teacher, the input of its classifier, [N, features]."""
    targets: Tensor | None = None
    """Soft labels [N, classes], which a client rule may set. `cross_entropy` then uses them."""

    def part(self, index: int) -> slice:
        start = sum(self.parts[:index])
        return slice(start, start + self.parts[index])

    def probabilities(self) -> Tensor:
        """The `targets` if there are any, and else the labels one-hot: [N, classes]."""
        return F.one_hot(self.labels, len(self.log_prior)).float() if self.targets is None else self.targets

    def cross_entropy(self, logits: Tensor, part: int | None = None, among: Tensor | None = None) -> Tensor:
        """The mean over the batch or one part. `logits` may be cut to a prefix; `among` masks the rest."""
        logits = logits + self.log_prior[: logits.shape[1]]
        if among is not None:
            logits = torch.where(among, logits, _MASKED)
        rows = slice(None) if part is None else self.part(part)
        labels = self.labels if self.targets is None else self.targets[:, : logits.shape[1]]
        return F.cross_entropy(logits[rows], labels[rows])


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
    """A client's images with a tier's model, as `Continual.answer` and `choose_buffer` get them."""

    question: Tensors
    model: TierModel
    kernels: AnyKernels
    classes: Classes
    fresh: Examples
    """The client's training images of this task."""
    buffered: Examples
    held_out: Examples
    rng: np.random.Generator
    augmented: Examples = field(kw_only=True)
    """`buffered` and then `fresh`, cropped and flipped as in training, and anew at each reading."""

    @torch.no_grad()
    def features(self, examples: Examples) -> Tensor:
        """The classifier's input for each image, in evaluation mode: [N, features]."""
        head = self.model.weights[f"{self.model.layout.wiring.exits[-1].name}.weight"]
        parts = (self.model.features(images, self.kernels) for images, _ in examples.batches(_READ_BATCH))
        return torch.cat([head[:0], *parts])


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
    warn: Callable[[str], None]
    """Tells the user something once, and records it with the results."""

    def set_classifier(self, tier: int, weight: Tensor, bias: Tensor) -> None:
        """Score and export `tier` with this linear layer, [classes, features] and [classes], on its features.

        It lasts until the next task's end. Training and teachers go on with the trained head.
        """
        own, trained = self.model.tiers[tier], self.model.tier_model(tier).weights
        head = own.selection.layout.wiring.exits[-1].name
        for part, given in (("weight", weight), ("bias", bias)):
            check_like(trained[f"{head}.{part}"], given, f"The {part} of tier {tier}'s classifier")
        classifier = {f"{head}.weight": weight.detach().float(), f"{head}.bias": bias.detach().float()}
        self.model = self.model.with_tier(tier, replace(own, classifier=classifier))
