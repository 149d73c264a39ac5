"""One tier as a self-contained PyTorch module, for evaluation, prediction and export."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from drod._utils.errors import DrodError
from drod.data.dataset import Images, Integers
from drod.nn.engine import TorchKernels
from drod.nn.model import TierModel
from drod.nn.preprocessing import MEAN, STD
from drod.runs.model_file import TrainedModel

Floats = NDArray[np.float32]

_PIXELS_PER_BATCH = 2**16


class Classifier(nn.Module):
    """RGB images [N, 3, S, S] in [0, 1] to logits [N, classes]."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: TierModel) -> None:
        super().__init__()
        self._wiring = model.layout.wiring
        self.register_buffer("mean", torch.tensor(MEAN)[:, None, None])
        self.register_buffer("std", torch.tensor(STD)[:, None, None])
        # The smaller tiers' exits are for training alone.
        *inner, _ = model.layout.wiring.exits
        unused = tuple(f"{head.name}." for head in inner)
        self._buffer_names = {
            name: name.replace(".", "_") for name in model.folded if not name.startswith(unused)
        }
        for name, buffer_name in self._buffer_names.items():
            # Copied, because a view would take the whole global tensor into an exported file.
            self.register_buffer(buffer_name, model.folded[name].clone(memory_format=torch.contiguous_format))
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        folded = {name: getattr(self, buffer_name) for name, buffer_name in self._buffer_names.items()}
        return self._wiring.forward(folded, (images - self.mean) / self.std, TorchKernels(), None, False)[-1]

    @torch.no_grad()
    def logits(self, inputs: Floats) -> Floats:
        logits: Floats = self(torch.from_numpy(inputs)).numpy()
        return logits


def classifier(trained: TrainedModel, tier: int) -> Classifier:
    if tier not in range(tiers := len(trained.model.tiers)):
        raise DrodError(f"There is no tier {tier}. This run has tiers 0, the largest, to {tiers - 1}.")
    return Classifier(trained.model.tier_model(tier))


def input_batches(images: Images, rows: Integers | None = None) -> Iterator[Floats]:
    """Yield `rows` (default: all) of uint8 `images` [N, S, S, 3] as batches [n, 3, S, S] in [0, 1]."""
    rows = np.arange(len(images)) if rows is None else rows
    length = max(1, _PIXELS_PER_BATCH // images.shape[1] ** 2)
    for start in range(0, len(rows), length):
        pixels = images[rows[start : start + length]].transpose(0, 3, 1, 2)
        yield np.ascontiguousarray(pixels, np.float32) / np.float32(255)
