"""Random generators keyed by seed, purpose and position, so that no draw depends on earlier ones."""

import zlib

import numpy as np


def generator(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """The generator for one `purpose` at one `position`, such as a task, a round and a client."""
    key = (zlib.crc32(purpose.encode()), *position)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
