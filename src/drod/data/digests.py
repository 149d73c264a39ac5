"""Hashes by which an image is known from its pixels, whatever its file."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from drod.data.dataset import Images
from drod.data.mapped import release

Digests = NDArray[np.uint64]
"""[N, 2]: 128 bits of the hash of each image's pixels."""

CALIBRATION_ONE_IN = 5
"""Frozen encoders hold one image in so many out for calibration. Its pixels alone decide which."""

_IMAGES_AT_ONCE = 64


def digests(images: Images) -> Digests:
    found = bytearray()
    for start in range(0, len(images), _IMAGES_AT_ONCE):
        for image in images[start : start + _IMAGES_AT_ONCE]:
            found += hashlib.sha256(np.ascontiguousarray(image).data).digest()[:16]
        release(images)
    return np.frombuffer(found, "<u8").reshape(-1, 2)


def as_keys(found: Digests) -> list[bytes]:
    """The same hashes as bytes, for sets and databases."""
    return [digest.tobytes() for digest in found]


def as_digests(keys: Iterable[bytes]) -> Digests:
    return np.frombuffer(b"".join(keys), "<u8").reshape(-1, 2)


def is_for_calibration(key: bytes) -> bool:
    return int.from_bytes(key[8:], "little") % CALIBRATION_ONE_IN == 0
