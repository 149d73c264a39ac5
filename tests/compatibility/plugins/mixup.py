"""A client rule: train on blends of two new images and of their labels (Zhang et al., 2018).

drod run --set plugins=[examples/mixup.py] --set method.client=mixup
"""

from dataclasses import replace

import numpy as np
import torch
from pydantic import PositiveFloat

from drod.methods import Batch, ClientRule, register


@register("mixup")
class Mixup(ClientRule):
    alpha: PositiveFloat = 1.0

    def change_batch(self, batch: Batch, rng: np.random.Generator) -> Batch:
        share, new = float(rng.beta(self.alpha, self.alpha)), batch.parts[0]
        # Replayed images are their own partners, so that logits stored with them still fit.
        partners = torch.from_numpy(np.r_[rng.permutation(new), new : len(batch.labels)])
        images, targets = batch.images, batch.probabilities()
        return replace(
            batch, images=images[partners].lerp(images, share), targets=targets[partners].lerp(targets, share)
        )
