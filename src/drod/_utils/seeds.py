"""Random generators derived from what they are for, so that no draw depends on what ran before it."""

import zlib

import numpy as np


def generator(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """The stream of draws for one purpose at one position, such as a task, a round and a client."""
    key = (zlib.crc32(purpose.encode()), *position)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
