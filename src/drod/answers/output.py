"""The one output that an export has, and the answers in it.

Its softmax gives the probabilities, and its largest logit is 1. For an unknown image the logits are
multiplied by `UNKNOWN_SCALE`, which keeps their order and leaves all classes equally likely.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from drod.data.dataset import Integers, Mask

UNKNOWN_SCALE = 2.0**-24
UNKNOWN_BELOW = 0.5
"""An image is unknown if its largest logit is below this."""

UNCHECKED = (
    "This model cannot tell unknown images, so no answer of it is sure. To get one that can, run "
    "drod calibrate RUN --data FIELD --out DIR, with labelled photos that it has not learnt from."
)


class Outputs(NamedTuple):
    """What a tier makes of N images, before its rule."""

    scores: NDArray[np.float32]
    """[N, classes]"""
    features: NDArray[np.float32]
    """[N, features], of any length."""


class Answers(NamedTuple):
    """For N images. A model that cannot check its answers has neither unknown nor sure ones."""

    logits: NDArray[np.float32]
    """[N, classes]. Those of an unknown image are at their full size here."""
    unknown: Mask
    sure: Mask

    @classmethod
    def joined(cls, batches: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    @property
    def labels(self) -> Integers:
        return np.asarray(self.logits.argmax(axis=1))

    @property
    def probabilities(self) -> NDArray[np.float64]:
        """[N, classes]"""
        odds = np.exp(self.logits - self.logits.max(axis=1, keepdims=True), dtype=np.float64)
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def read_output(output: NDArray[np.float32], metadata: Mapping[str, str]) -> Answers:
    """The answers in the `output` [N, classes] of an export that has this `metadata`."""
    if not checks_answers(metadata):
        return Answers(output, np.zeros(len(output), bool), np.zeros(len(output), bool))
    largest = output.max(axis=1)
    unknown = largest < float(metadata["unknown_below"])
    answers = Answers(output / largest[:, None], unknown, ~unknown)
    reaches = answers.probabilities.max(axis=1) >= float(metadata["threshold"])
    return answers._replace(sure=reaches & ~unknown)


def checks_answers(metadata: Mapping[str, str]) -> bool:
    """Whether an export can tell unknown and sure answers. Those of drod 0.1 cannot."""
    return "unknown_below" in metadata
