"""DER++ (Buzzega et al., 2020): replay both the labels and the logits that were stored with them."""

import torch
from torch import Tensor

from drod.methods.continual.arguments import Batch
from drod.methods.continual.base import Continual
from drod.settings.section import NonNegative


class DerPP(Continual):
    alpha: NonNegative = 0.1
    """The weight of the squared error to stored logits."""
    beta: NonNegative = 0.5
    """The weight of the cross-entropy on a second, independent draw."""

    buffer = "reservoir"
    needs_buffer = True
    replay_draws = 2
    separate_passes = True
    stores_logits = True
    replayable = True

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        loss = batch.cross_entropy(logits, part=0)
        if batch.stored_logits is None:
            return loss
        stored = batch.stored_logits[: batch.parts[1]]
        error = torch.where(stored.isnan(), 0, logits[batch.part(1)] - stored)
        return loss + self.alpha * error.square().mean() + self.beta * batch.cross_entropy(logits, part=2)
