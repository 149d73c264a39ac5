"""All that a linear head needs to know of some images. Sums add over images, clients and tasks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from drod.data.dataset import Integers
from drod.frozen.features import STEPS, Features

_ROWS = 128

Doubles = NDArray[np.float64]
Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Sums:
    """Every entry is a whole multiple of 1 / STEPS², so adding and subtracting are exact up to 2²⁵ images."""

    counts: Doubles
    """[classes]"""
    class_sums: Doubles
    """[classes, D]: each class's features, added up."""
    triangle: Doubles
    """[D(D + 1) / 2]: the lower triangle of the Gram matrix Σ x xᵀ, row by row.

    So the sums of a smaller tier's features are a prefix of these.
    """

    @classmethod
    def zeros(cls, classes: int, features: int) -> Self:
        return cls(np.zeros(classes), np.zeros((classes, features)), np.zeros(triangle_size(features)))

    @classmethod
    def of(cls, features: Features, labels: Integers, classes: int) -> Self:
        if not len(labels):
            return cls.zeros(classes, features.shape[1])
        x = features / STEPS
        width, present = x.shape[1], np.unique(labels)
        sums = cls.zeros(classes, width)
        sums.counts[:] = np.bincount(labels, minlength=classes)
        sums.class_sums[present] = (present[:, None] == labels) @ x
        for start in range(0, width, _ROWS):  # in strips, so that the whole square never exists
            end = min(width, start + _ROWS)
            strip, lower = x[:, start:end].T @ x[:, :end], np.tri(end - start, end, start, dtype=bool)
            sums.triangle[triangle_size(start) : triangle_size(end)] = strip[lower]
        return sums

    @property
    def images(self) -> int:
        return int(self.counts.sum())

    @property
    def features(self) -> int:
        return int(self.class_sums.shape[1])

    def __add__(self, other: "Sums") -> "Sums":
        if not (self.counts.any() and other.counts.any()):
            return self if self.counts.any() else other
        return Sums(
            self.counts + other.counts, self.class_sums + other.class_sums, self.triangle + other.triangle
        )

    def trace(self) -> float:
        """The sum of the images' squared lengths."""
        return float(self.triangle[np.cumsum(np.arange(1, self.features + 1)) - 1].sum())

    def prefix(self, features: int) -> "Sums":
        """The same images, with only their first `features`."""
        return Sums(self.counts, self.class_sums[:, :features], self.triangle[: triangle_size(features)])

    def with_classes(self, classes: int) -> "Sums":
        """With room for new classes, which have no images yet."""
        added = classes - len(self.counts)
        return Sums(
            np.pad(self.counts, (0, added)), np.pad(self.class_sums, ((0, added), (0, 0))), self.triangle
        )

    def to_arrays(self, prefix: str) -> Arrays:
        return {f"{prefix}/{name}": array for name, array in vars(self).items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]], prefix: str) -> Self:
        return cls(*(arrays[f"{prefix}/{name}"] for name in ("counts", "class_sums", "triangle")))


def triangle_size(features: int) -> int:
    return features * (features + 1) // 2
