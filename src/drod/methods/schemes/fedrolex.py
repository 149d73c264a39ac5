"""FedRolex (Alam et al., 2022): HeteroFL's step, on a window of channels that moves by one each round."""

import torch

from drod.methods.schemes.base import Assignment
from drod.methods.schemes.heterofl import HeteroFL
from drod.nn.slicing import Selection


class FedRolex(HeteroFL):
    replayable = True

    def select(self, assignment: Assignment) -> Selection:
        full = assignment.global_layout.widths
        device = next(iter(assignment.weights.values())).device
        windows = {
            group: (torch.arange(width, device=device) + assignment.clock.elapsed) % full[group]
            for group, width in assignment.layout.widths.items()
            if width < full[group]
        }
        return Selection(assignment.layout, windows)
