"""Loss terms that several methods share."""

import torch.nn.functional as F
from torch import Tensor


def soft_cross_entropy(student: Tensor, teacher: Tensor, temperature: float = 1.0) -> Tensor:
    """Distillation from fixed `teacher` logits [N, classes], with no factor of the temperature squared."""
    return F.cross_entropy(student / temperature, F.softmax(teacher.detach() / temperature, dim=1))
