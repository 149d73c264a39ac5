"""A continual method: replay, then give new classes the head norms of old ones (Zhao et al., 2020).

drod run --set plugins=[examples/weight_aligning.py] --set continual.method=aligned_er
"""

from dataclasses import replace

import torch

from drod.methods import ER, TaskEnd, register


@register("aligned_er")
class AlignedER(ER):
    def end_task(self, task: TaskEnd) -> None:
        old, seen = task.classes.old, task.classes.seen
        if not 0 < old < seen:
            return
        for index, tier in enumerate(task.model.tiers):
            model = task.model.tier_model(index)
            head = model.layout.wiring.exits[-1].name
            norms = model.weights[f"{head}.weight"].norm(dim=1)
            scale = torch.ones_like(norms)
            scale[old:seen] = norms[:old].mean() / norms[old:seen].mean()
            shift = (1 - scale) * model.weights[f"{head}.bias"]  # so that the biases stay as they are
            task.model = task.model.with_tier(index, replace(tier, correction=torch.stack([scale, shift])))
