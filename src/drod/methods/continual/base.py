"""The base class of continual methods."""

from typing import ClassVar, Literal

import numpy as np
from pydantic import NonNegativeInt
from torch import Tensor

from drod.methods.arguments import Batch, TaskEnd, Visit
from drod.methods.clock import Classes
from drod.methods.registry import Method
from drod.nn.tensors import Tensors


class Continual(Method):
    """A continual method: how a fleet keeps old classes while it learns new ones.

    Derive from it, or from `ER` to start with replay, `register` the class, and choose it with
    `continual.method`. Annotated fields become the settings `options.NAME.*`. The class variables say what
    the method needs, such as a buffer or a teacher. Every hook has a default, and together they fine-tune.

    In each step, on a client: `loss`, then `penalty`. After a task's last round: `end_task` on the server,
    which may ask clients to `answer`, and then `choose_buffer` on each client. For features, a client's own
    state or a change to the batch, derive from `ClientRule` as well.
    """

    buffer: ClassVar[Literal["none", "reservoir", "balanced", "chosen"]] = "none"
    """A reservoir admits images as they are first trained on; the others at each task's end.

    A balanced buffer takes random images of each class in turn, and a chosen one what `choose_buffer` says.
    """
    needs_buffer: ClassVar[bool] = False
    """Whether the method is meaningless with no slots."""
    replay_draws: ClassVar[NonNegativeInt] = 0
    """Batches drawn from the buffer for each step."""
    separate_passes: ClassVar[bool] = False
    """Whether each part of a batch goes through BatchNorm alone."""
    stores_logits: ClassVar[bool] = False
    """Whether a reservoir keeps the logits that the client's own tier gave an image on admission."""
    distils: ClassVar[bool] = False
    """Whether clients get their tier of the previous task's final model as a teacher."""
    imitates_start: ClassVar[bool] = False
    """Whether clients of tier 0 get the pretrained network as a teacher, if they can run all of it."""
    pools_tasks: ClassVar[bool] = False
    """Whether all tasks are trained at once, in as many rounds and steps as they would take in turn."""
    averages_answers: ClassVar[bool] = False
    """Whether `end_task` takes the answers' mean, weighted by examples, and not their sum."""
    replayable: ClassVar[bool] = False
    """Whether `loss` is the same in every task, so that a step can be captured as a CUDA graph."""

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """A scalar from `logits` [N, classes]."""
        return batch.cross_entropy(logits)

    def penalty(self, weights: Tensors, companions: dict[str, Tensors], lr: float) -> Tensor | None:
        """A term on the step's slice of the weights. `companions` are sliced to match."""
        return None

    def hold_out(self, buffered: np.ndarray, fresh: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Images to keep from training in this task, as positions in the two arrays of labels joined."""
        return np.empty(0, dtype=np.int64)

    def choose_buffer(self, visit: Visit, slots: int) -> np.ndarray:
        """Under `buffer = "chosen"`: at most `slots` positions in `visit.buffered` and `visit.fresh` joined.

        The buffer keeps their order. Put the best first, since a buffer that must shrink drops its last.
        """
        raise NotImplementedError

    def end_task(self, task: TaskEnd) -> None:
        """Runs on the server."""

    def answer(self, visit: Visit) -> Tensors:
        """Runs on a client when `end_task` asks. What it returns leaves the client."""
        raise NotImplementedError

    def accepts(self, answer: Tensors, question: Tensors, weights: Tensors, classes: Classes) -> bool:
        """Whether a real client's `answer` has the form that `end_task` needs. `weights` are those it got."""
        return True

    def answer_like(self, question: Tensors, weights: Tensors, classes: Classes) -> Tensors:
        """A tensor of the shape and type of each that an answer may have. Secure aggregation needs it.

        `ask` then yields one answer for each tier of clients: the sum of theirs, or see `averages_answers`.
        """
        raise NotImplementedError
