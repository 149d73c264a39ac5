"""A client rule that pulls each image's features towards the fleet's mean for its class, as FedProto does.

drod run --set plugins=[examples/prototypes.py] --set method.client=prototypes
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from drod.methods import ClientRule, LocalStep, RoundEnd, register


@register("prototypes")
class Prototypes(ClientRule):
    strength: float = 1.0

    keeps = sends = {"sums": ("classes", "features"), "counts": ("classes",)}  # noqa: RUF012

    def extra_loss(self, step: LocalStep) -> Tensor:
        labels = step.batch.labels
        # The steps' own features, since those of evaluation mode lie elsewhere while BatchNorm lags.
        step.kept["sums"].index_add_(0, labels, step.features.detach().float())
        step.kept["counts"].index_add_(0, labels, torch.ones(len(labels), device=labels.device))
        counts = step.shared["counts"][labels]
        prototypes = step.shared["sums"][labels] / counts.clamp(min=1e-9)[:, None]
        return self.strength * ((step.features - prototypes).square().mean(dim=1) * (counts > 0)).mean()

    def end_round(self, end: RoundEnd) -> Mapping[str, Any]:
        return {name: end.kept.pop(name) for name in self.sends}
