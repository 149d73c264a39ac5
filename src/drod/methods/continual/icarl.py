"""iCaRL (Rebuffi et al., 2017): distil with a binary loss, herd exemplars, and pick the nearest mean."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from drod._utils.errors import DrodError
from drod.methods.arguments import Batch, TaskEnd, Visit
from drod.methods.clock import Classes
from drod.methods.continual.base import Continual
from drod.nn.tensors import Tensors, are_alike
from drod.settings import Settings

_NO_MEAN = "so iCaRL has no mean for them, and the tier never answers with them. Raise continual.buffer."


class ICaRL(Continual):
    buffer = "chosen"
    needs_buffer = True
    replay_draws = 1
    distils = True

    def check_settings(self, settings: Settings) -> None:
        if settings.train.prior_correction:
            raise DrodError(
                "icarl has no softmax for train.prior_correction to act on, and the plus recipes turn that "
                "on. Pass --set train.prior_correction=false."
            )

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        old, seen = batch.classes.old, batch.classes.seen
        targets = batch.probabilities()[:, :seen].clone()
        if batch.teacher_logits is not None:
            # A new image of an old class keeps its label, since the teacher has never seen its like.
            taught = ~targets[:, :old].any(dim=1, keepdim=True)
            taught[batch.parts[0] :] = True
            targets[:, :old] = batch.teacher_logits[:, :old].sigmoid().where(taught, targets[:, :old])
        return F.binary_cross_entropy_with_logits(logits[:, :seen], targets, reduction="sum") / len(logits)

    def choose_buffer(self, visit: Visit, slots: int) -> np.ndarray:
        """Classes take turns, each with its best image first. One with no new image keeps its order."""
        features, labels = (part.cpu() for part in _unit_features(visit))
        turns = torch.full_like(labels, len(labels))
        for label in labels.unique():
            rows = (labels == label).nonzero()[:, 0]
            if rows[-1] >= len(visit.buffered):
                rows = rows[herd(features[rows], slots)]
            turns[rows] = torch.arange(len(rows))
        return turns.argsort(stable=True)[:slots].numpy()

    def end_task(self, task: TaskEnd) -> None:
        smaller = None
        for tier, layout in reversed(list(enumerate(task.model.ladder.layouts))):
            question = {"width": torch.tensor([layout.widths[layout.wiring.exits[-1].inputs]])}
            sums = sum(answer.tensors["sums"] for answer in task.ask(tier, question))
            if not isinstance(sums, Tensor):
                task.warn(f"No client with images can run tier {tier}, so iCaRL left it its trained head.")
                continue
            smaller = sums if smaller is None else filled_in(sums, smaller)
            task.set_classifier(tier, *nearest_mean(smaller))
            if not sums[: task.classes.seen].any(dim=1).all():
                is_filled = smaller[: task.classes.seen].any(dim=1).all()
                task.warn(
                    f"After some tasks, the clients that can run tier {tier} had no image of some classes, "
                    + ("so iCaRL estimated their means from a smaller tier's." if is_filled else _NO_MEAN)
                )

    def answer(self, visit: Visit) -> Tensors:
        features, labels = _unit_features(visit)
        return {"sums": F.one_hot(labels, len(visit.classes.current)).T.float() @ features}

    def accepts(self, answer: Tensors, question: Tensors, weights: Tensors, classes: Classes) -> bool:
        return are_alike(answer, self.answer_like(question, weights, classes))

    def answer_like(self, question: Tensors, weights: Tensors, classes: Classes) -> Tensors:
        return {"sums": torch.zeros(len(classes.current), int(question["width"]))}


def herd(features: Tensor, most: int) -> list[int]:
    """Rows of `features`, each the one that brings the mean of those so far nearest to the mean of all."""
    mean, total = features.mean(dim=0), torch.zeros_like(features[0])
    chosen: list[int] = []
    for count in range(1, min(most, len(features)) + 1):
        distances = (total + features - count * mean).norm(dim=1)
        distances[chosen] = torch.inf
        chosen.append(int(distances.argmin()))
        total = total + features[chosen[-1]]
    return chosen


def filled_in(sums: Tensor, smaller: Tensor) -> Tensor:
    """`sums` [classes, features], with an estimate for each class that only the `smaller` tier's sums have.

    That tier's features stand for the first of these. So a class's mean lies off the other classes' average
    as it does there.
    """
    shared = sums.any(dim=1) & smaller.any(dim=1)
    lacking = ~sums.any(dim=1) & smaller.any(dim=1)
    own, theirs = F.normalize(sums), F.normalize(smaller)
    count = shared.sum().clamp(min=1)
    offsets = F.pad(theirs - theirs[shared].sum(dim=0) / count, (0, sums.shape[1] - smaller.shape[1]))
    return torch.where(lacking[:, None], own[shared].sum(dim=0) / count + offsets, sums)


def nearest_mean(sums: Tensor) -> tuple[Tensor, Tensor]:
    """A linear layer from `sums` [classes, features]: of unit means, the nearest has the largest product."""
    means, known = F.normalize(sums), sums.any(dim=1)
    # A class with no mean scores below the others' average. A huge bias would spoil an int8 export's range.
    average = means.sum(dim=0) / known.sum().clamp(min=1)
    return means.where(known[:, None], average), known.float() - 1


def _unit_features(visit: Visit) -> tuple[Tensor, Tensor]:
    """Of the buffer and then the task's images: features of length 1 [N, features], and labels [N]."""
    features = torch.cat([visit.features(visit.buffered), visit.features(visit.fresh)])
    return F.normalize(features), torch.cat([visit.buffered.labels, visit.fresh.labels])
