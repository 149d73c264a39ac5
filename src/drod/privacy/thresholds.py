"""How many photos it takes before a total may be opened, or is worth its noise."""

import math

from drod.privacy.noise import noise_multiplier
from drod.settings.privacy import PrivacySettings

FEWEST_IN_ROW = 3
"""A row of a secure total of sums is one class's photos added up, and has none or at least so many."""

FEWEST_FROM_CLIENT = 6
"""Under `--watch`, the photos that a client must have for a secure total."""

# For each class and unit of noise. Fewer make more updates, whose noise adds up, and more make a longer wait.
_PHOTOS_PER_NOISE = 18
_STEPS = 40
_SMALLEST_STEP = 10


def is_hidden(photos: int) -> bool:
    """Whether a row of so many photos shows none of them."""
    return photos == 0 or photos >= FEWEST_IN_ROW


def photos_to_outweigh_noise(privacy: PrivacySettings) -> int:
    """How many an update needs, if it has one draw of noise."""
    return math.ceil(_PHOTOS_PER_NOISE * noise_multiplier(*privacy.guarantee) * len(privacy.classes))


def counting_step(privacy: PrivacySettings) -> int:
    """Under `privacy.epsilon` a client tells how many of its photos wait only in whole steps of this size."""
    return max(_SMALLEST_STEP, photos_to_outweigh_noise(privacy) // _STEPS)
