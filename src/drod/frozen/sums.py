"""All that a linear head needs to know of some images. Sums add over images, clients and tasks."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from drod.data.aliases import ClassMap
from drod.data.dataset import Integers, Mask
from drod.frozen.features import STEPS, Features
from drod.privacy.fixed_point import Arrays

_ROWS = 128
PARTS = ("fit", "aside")

Doubles = NDArray[np.float64]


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
        """An image whose label is −1, of a retired class, is in the Gram matrix alone."""
        if not len(labels):
            return cls.zeros(classes, features.shape[1])
        x = features / STEPS
        width = x.shape[1]
        present = np.unique(labels[labels >= 0])
        sums = cls.zeros(classes, width)
        sums.counts[:] = np.bincount(labels[labels >= 0], minlength=classes)
        sums.class_sums[present] = (present[:, None] == labels) @ x
        for where, strip in strips(x, x):
            sums.triangle[where] = strip
        return sums

    @property
    def images(self) -> int:
        return int(self.counts.sum())

    @property
    def features(self) -> int:
        return int(self.class_sums.shape[1])

    @property
    def is_zero(self) -> bool:
        return not (self.counts.any() or self.class_sums.any() or self.triangle.any())

    def __add__(self, other: "Sums") -> "Sums":
        if self.is_zero or other.is_zero:
            return other if self.is_zero else self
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


@dataclass(frozen=True, eq=False)
class SplitSums:
    """The sums of some images of one tier, in two parts. A client's reply is one, and so is their total."""

    fit: Sums
    calibration: Sums
    """Of the images that calibrate a head made from `fit` alone. The final head learns from both."""

    @classmethod
    def zeros(cls, classes: int, features: int) -> Self:
        return cls(Sums.zeros(classes, features), Sums.zeros(classes, features))

    @classmethod
    def of(cls, features: Features, labels: Integers, for_calibration: Mask, classes: int) -> Self:
        masks = (~for_calibration, for_calibration)
        return cls(*(Sums.of(features[mask], labels[mask], classes) for mask in masks))

    @staticmethod
    def shapes(classes: int, features: int) -> dict[str, tuple[int, ...]]:
        """Of the arrays that `to_arrays` gives."""
        own = {
            "counts": (classes,),
            "class_sums": (classes, features),
            "triangle": (triangle_size(features),),
        }
        return {f"{part}/{name}": shape for part in PARTS for name, shape in own.items()}

    @property
    def images(self) -> int:
        return self.fit.images + self.calibration.images

    def __add__(self, other: "SplitSums") -> "SplitSums":
        return SplitSums(self.fit + other.fit, self.calibration + other.calibration)

    def __sub__(self, other: "SplitSums") -> "SplitSums":
        taken = other.to_arrays()
        return self.from_arrays({name: array - taken[name] for name, array in self.to_arrays().items()})

    def with_classes(self, classes: int) -> "SplitSums":
        return SplitSums(self.fit.with_classes(classes), self.calibration.with_classes(classes))

    def with_edit(self, edit: ClassMap) -> "SplitSums":
        parts = (self.fit, self.calibration)
        return SplitSums(*(Sums(edit.add_up(p.counts), edit.add_up(p.class_sums), p.triangle) for p in parts))

    def to_arrays(self, prefix: str = "") -> Arrays:
        fit, calibration = (prefix + part for part in PARTS)
        return self.fit.to_arrays(fit) | self.calibration.to_arrays(calibration)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]], prefix: str = "") -> Self:
        return cls(*(Sums.from_arrays(arrays, prefix + part) for part in PARTS))

    def to_integers(self) -> Arrays:
        """int64, as clients send them. Nothing is rounded."""
        return {
            name: np.multiply(array, STEPS**2, out=np.empty(array.shape, np.int64), casting="unsafe")
            for name, array in self.to_arrays().items()
        }

    @classmethod
    def from_integers(cls, arrays: Mapping[str, Integers]) -> Self:
        return cls.from_arrays({name: array / STEPS**2 for name, array in arrays.items()})


def strips(left: Doubles, right: Doubles) -> Iterator[tuple[slice, Doubles]]:
    """The lower triangle of leftᵀ·right, both [N, D], in parts, so that the whole square never exists."""
    for start in range(0, left.shape[1], _ROWS):
        end = min(left.shape[1], start + _ROWS)
        strip = left[:, start:end].T @ right[:, :end]
        lower = np.tri(end - start, end, start, dtype=bool)
        yield slice(triangle_size(start), triangle_size(end)), strip[lower]


def reply_bytes(classes: int, features: int) -> int:
    """The size of a client's `SplitSums`."""
    return 8 * sum(map(math.prod, SplitSums.shapes(classes, features).values()))


def triangle_size(features: int) -> int:
    return features * (features + 1) // 2
