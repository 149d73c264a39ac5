"""What `privacy.*` cannot be combined with, and the fleets that are too small or too large for it."""

import hashlib

from drod._utils.errors import DrodError
from drod.settings.privacy import MAX_GROUP
from drod.settings.schema import Settings


def check_privacy(settings: Settings) -> None:
    if settings.privacy.adds_noise and settings.learner == "trained":
        raise DrodError(
            "privacy.epsilon needs frozen encoders, which use each photo once. Training uses a photo in "
            "every round and again in replay, so the noise for a useful guarantee would leave nothing "
            "learnt. Use the preset frozen, or privacy.secure_aggregation alone."
        )
    if settings.privacy.adds_noise and not settings.privacy.classes:
        raise DrodError(
            "privacy.epsilon needs privacy.classes, the public list of the class names, because a list "
            "that is read from the photos would give away a class's only photo. Give it as in "
            "--set 'privacy.classes=[cat,dog]', or for class folders as in "
            '--set "privacy.classes=[$(ls photos | paste -sd,)]".'
        )
    if settings.privacy.secure_aggregation and settings.fleet.compression:
        raise DrodError(
            "fleet.compression gives each client's changes scales of their own, so they cannot be added up "
            "under privacy.secure_aggregation. Choose one of the two."
        )


def check_groups(settings: Settings) -> None:
    """Refuse a fleet with clients whose replies could never be in a secure total.

    It is no part of loading the settings, since a real fleet's roster grows one device at a time.
    """
    privacy, fleet = settings.privacy, settings.fleet
    if not privacy.secure_aggregation:
        return
    minimum, counts = privacy.min_clients, fleet.counts()
    for tier, count in enumerate(counts):
        if 0 < count < minimum:
            raise DrodError(
                f"privacy.secure_aggregation opens no total of fewer than {minimum} clients, and tier {tier} "
                f"has {count}. Add clients to it, put its clients and another tier's together in the smaller "
                f"of the two, or lower privacy.min_clients, down to 2."
            )
    if fleet.participants() < minimum:
        raise DrodError(
            f"privacy.secure_aggregation opens no total of fewer than {minimum} clients, and a round has "
            f"{fleet.participants()}. Raise fleet.participation."
        )
    if (largest := sum(counts) if privacy.adds_noise else max(counts)) > MAX_GROUP:
        raise DrodError(
            f"A total of privacy.secure_aggregation takes up to {MAX_GROUP} clients, and this fleet has "
            f"one of {largest:,}."
        )


def basis_of_noise(settings: Settings) -> str:
    """A hash of what two noisy replies must share, to be added up."""
    privacy = settings.privacy.model_dump(exclude={"classes", "dropouts"})
    images = settings.data.model_dump(include={"image_size", "resize", "intensity_range"})
    return hashlib.sha256(ascii((privacy, images, settings.model.encoders)).encode()).hexdigest()[:8]
