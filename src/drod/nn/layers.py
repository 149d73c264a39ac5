"""The description of a convolution with BatchNorm, which backbones write and kernels compute."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

NORM_EPS = 1e-5
NORM_MOMENTUM = 0.1


@dataclass(frozen=True)
class Unit:
    """A convolution, a BatchNorm, and usually a ReLU. Its tensors are NAME.weight, .scale and .shift."""

    name: str
    inputs: str
    outputs: str
    kernel: int
    stride: int
    side: int
    """Height and width of the output."""
    relu: bool = True
    ceiling: float = math.inf
    """The most that the ReLU lets through: 6 for ReLU6."""
    depthwise: bool = False
    """Whether each channel has one 3×3 filter of its own. `inputs` and `outputs` are then the same group."""


class TrainMode(NamedTuple):
    """What the BatchNorm layers need in a training pass."""

    statistics: Mapping[str, "Tensor"]
    """Each layer's running mean and variance [2, channels], which the pass updates in place."""
    momentum: float
    eps: float
