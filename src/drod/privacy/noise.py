"""Discrete Gaussian noise for differential privacy. OpenDP calibrates it, and draws it exactly.

OpenDP seeds its generator from the operating system, and takes no seed. It is imported late, as an extra.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drod._utils.extras import require_extra
from drod.settings.privacy import PrivacySettings

# A sum of n discrete Gaussians of scale s is not quite one of scale s√n. By Kairouz, Liu and Steinke (2021),
# that adds at most √d · 10 n · exp(−π² s²) to sensitivity ÷ scale, for d values. From this s on, it is under
# 1e-50 for any run that drod takes, and the margin covers it many times over.
_SMALLEST_SHARE = 4.0
_MARGIN = 1 + 1e-9


def require_opendp(privacy: PrivacySettings) -> None:
    if privacy.adds_noise:
        require_extra("privacy", "privacy.epsilon")


@cache
def noise_multiplier(epsilon: float, delta: float) -> float:
    """The least scale, in units of the L2 sensitivity, that gives the guarantee through concentrated DP."""
    dp = _opendp()

    def measurement(scale: float) -> Any:
        return dp.c.make_fix_delta(dp.c.make_zCDP_to_approxDP(_gaussian(scale)), delta)

    return _MARGIN * float(dp.binary_search_param(measurement, 1.0, (epsilon, delta), bounds=(0.02, 1e4)))


def share_of(scale: float, shares: int) -> float:
    """The scale of each of so many draws, for their sum to protect as one of `scale` does."""
    return max(_SMALLEST_SHARE, scale / math.sqrt(shares))


def with_noise(values: NDArray[np.int64], scale: float) -> NDArray[np.int64]:
    return np.array(_gaussian(scale)(values.ravel()), np.int64).reshape(values.shape)


def _gaussian(scale: float) -> Any:
    dp = _opendp()
    return dp.m.make_gaussian(dp.vector_domain(dp.atom_domain(T="i64")), dp.l2_distance(T=float), scale)


def _opendp() -> Any:
    import opendp.prelude as dp

    dp.enable_features("contrib")  # OpenDP's name for what has not been through its formal vetting
    return dp
