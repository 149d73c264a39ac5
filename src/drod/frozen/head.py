"""A tier's linear head, from features to logits."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from drod.answers.output import Outputs
from drod.frozen.features import STEPS, Features
from drod.privacy.fixed_point import Arrays


@dataclass(frozen=True, eq=False)
class Head:
    weights: NDArray[np.float32]
    """[width, classes], for features of length 1."""
    bias: NDArray[np.float32]
    """[classes]"""

    @property
    def width(self) -> int:
        return len(self.weights)

    def logits(self, features: Features) -> NDArray[np.float32]:
        """[N, classes]"""
        return self.outputs(features).scores

    def outputs(self, features: Features) -> Outputs:
        """`features` may be those of a larger tier."""
        scaled: NDArray[np.float32] = np.divide(features[:, : self.width], STEPS, dtype=np.float32)
        return Outputs(scaled @ self.weights + self.bias, scaled)

    def with_classes(self, classes: int, bias: float) -> Self:
        """With outputs added up to `classes`, each of which always gives `bias`."""
        added = (0, classes - len(self.bias))
        weights = np.pad(self.weights, ((0, 0), added))
        return replace(self, weights=weights, bias=np.pad(self.bias, added, constant_values=bias))

    def to_arrays(self, prefix: str = "") -> Arrays:
        return {f"{prefix}weights": self.weights, f"{prefix}bias": self.bias}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]], prefix: str = "") -> Self:
        return cls(arrays[f"{prefix}weights"], arrays[f"{prefix}bias"])
