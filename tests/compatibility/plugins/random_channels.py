"""A scheme: each round, each tier gets random channels, after Federated Dropout (Caldas et al., 2018).

drod run --set plugins=[examples/random_channels.py] --set method.scheme=random_channels
"""

import torch

from drod.methods import Assignment, Scheme, Selection, register


@register("random_channels")
class RandomChannels(Scheme):
    def recalibrates(self) -> bool:
        return True  # running statistics would mix those of different channels

    def select(self, assignment: Assignment) -> Selection:
        full = assignment.global_layout.widths
        channels = {
            group: torch.from_numpy(assignment.rng.permutation(full[group])[:width])
            for group, width in assignment.layout.widths.items()
            if width < full[group]
        }
        return Selection(assignment.layout, channels)
