"""From a tier's scores and features to its answers: the probabilities, and which are unknown or sure.

Everything goes through the one output that an export has, which `output.py` reads.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from drod.answers.likeness import Means, Weights, likenesses, of_best_class
from drod.answers.output import UNKNOWN_BELOW, UNKNOWN_SCALE, Answers, Outputs, read_output
from drod.privacy.fixed_point import Arrays
from drod.results.schema import Calibration

RULE_BYTES = 2048
"""What a rule adds to an export at most, besides about a byte for each entry of its means and weights."""

UNCALIBRATED = Calibration(calibrated=False, images=0, temperature=1, threshold=None)

# Every bend leaves a gap of this size as it is, so that one range of temperatures suits them all.
_UNBENT_GAP = 4
_ARRAYS = ("means", "weights", "class_scales")


@dataclass(frozen=True, eq=False)
class Rule:
    """One tier's. The default leaves the scores as they are, and is sure of nothing."""

    calibration: Calibration = UNCALIBRATED
    means: Means | None = None
    weights: Weights | None = None
    """Of the features, if likeness goes by distance."""
    class_scales: NDArray[np.float32] | None = None
    """[classes]: what divides the temperature when a class is the answer. `drod calibrate` fits it."""

    @property
    def checks(self) -> bool:
        """Whether it can tell unknown and sure answers."""
        return self.calibration.likeness is not None

    def with_calibration(self, **changes: Any) -> Self:
        return replace(self, calibration=self.calibration.model_copy(update=changes))

    def likenesses(self, features: Any, xp: Any = np) -> Any:
        """[N, classes]. The rule must have means."""
        assert self.means is not None
        return likenesses(features, self.means, self.weights, xp)

    def output(self, scores: Any, features: Any, xp: Any = np) -> Any:
        """[N, classes], as an export gives it. `xp` is NumPy or PyTorch. `graph` does the same in ONNX."""
        fitted = self.calibration
        if fitted.bend is None:
            return scores
        gaps = xp.amax(scores, axis=1, keepdims=True) - scores
        scale = 1 if self.class_scales is None else of_best_class(xp.asarray(self.class_scales), gaps, xp)
        logits = 1 - bent(gaps * scale / fitted.temperature, fitted.bend)
        if not self.checks:
            return logits
        is_known = of_best_class(self.likenesses(features, xp), gaps, xp) >= fitted.likeness
        return xp.where(is_known, logits, logits * UNKNOWN_SCALE)

    def answers(self, outputs: Outputs) -> Answers:
        return read_output(self.output(*outputs), self.metadata())

    def metadata(self) -> dict[str, str]:
        """What an export says of it."""
        threshold = self.calibration.threshold if self.checks else None
        return {
            "calibrated": json.dumps(self.checks),
            "threshold": str(math.inf if threshold is None else threshold),
            **({"unknown_below": str(UNKNOWN_BELOW)} if self.checks else {}),
        }

    def to_arrays(self) -> Arrays:
        """As it is sent and stored. The default rule takes no array."""
        if self.calibration == UNCALIBRATED and self.means is None:
            return {}
        calibration = np.frombuffer(self.calibration.model_dump_json().encode(), np.uint8).copy()
        parts = {"calibration": calibration, **{name: getattr(self, name) for name in _ARRAYS}}
        return {f"rule/{name}": array for name, array in parts.items() if array is not None}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        if "rule/calibration" not in arrays:
            return cls()
        calibration = Calibration.model_validate_json(arrays["rule/calibration"].tobytes())
        return cls(calibration, **{name: arrays.get(f"rule/{name}") for name in _ARRAYS})


def bent(gaps: Any, bend: float) -> Any:
    """`gaps` to the best score, as gaps between logits. The larger `bend`, the nearer to their square roots.

    A ridge head's accuracy grows ever more slowly with the gap, which no temperature can follow.
    """
    return ((1 + bend * gaps) ** 0.5 - 1) * bend_factor(bend) if bend else gaps


def bend_factor(bend: float) -> float:
    return _UNBENT_GAP / (math.sqrt(1 + bend * _UNBENT_GAP) - 1)
