"""HeteroFL (Diao et al., 2021): fixed prefixes, static BatchNorm and a label mask."""

import torch
from torch import Tensor

from drod.methods.schemes.base import Scheme, Step
from drod.nn.slicing import Selection
from drod.nn.tensors import Tensors
from drod.settings.section import NonNegative


class HeteroFL(Scheme):
    clip: NonNegative = 0.0
    """The largest norm of a step's gradient; 0 for no limit.

    The original's 1 goes with a momentum of 0.9. Without that, it leaves this scheme alone undertrained.
    """
    label_mask: bool = True
    """Replace the logits of classes that a client has never had by 0, and leave their rows to others."""

    weighs_by_examples = False
    scales_by_width = True
    replayable = True

    def recalibrates(self) -> bool:
        return True

    def masks_labels(self) -> bool:
        return self.label_mask

    def loss(self, step: Step) -> Tensor:
        exits = [logits * step.owned if self.label_mask else logits for logits in step.exits(step.drawn)]
        return torch.stack([step.objective(logits) for logits in exits]).sum()

    def adjust_gradients(self, gradients: Tensors, weights: Tensors, selection: Selection) -> None:
        if self.clip:
            norm = torch.nn.utils.get_total_norm(list(gradients.values()))
            torch._foreach_mul_(list(gradients.values()), (self.clip / (norm + 1e-6)).clamp(max=1))
