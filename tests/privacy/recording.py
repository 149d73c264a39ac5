"""A check of everything that a server has received under secure aggregation."""

import base64
from collections import defaultdict

import numpy as np

from drod.exchange import messages
from drod.fleet import wire

SEALED_SIZES = [16 + 2**power for power in range(12, 22)]


def assert_nothing_shows(traffic, classes):
    """Each reply has only keys, shares, arrays as good as random, or names among `classes`."""
    asked_to_open = defaultdict(set)
    for _, request, reply in traffic:
        asked, arrays = request.message, reply.arrays
        _assert_has_no_count(reply.message, set(classes))
        match asked:
            case wire.Contribute():
                assert {name: array.shape for name, array in arrays.items()} in ({}, {"keys": (2, 32)})
            case wire.ShareSecrets() | wire.Unmask():
                size = 16 if isinstance(asked, wire.Unmask) else 48
                assert all(name.startswith("shares/") and one.nbytes == size for name, one in arrays.items())
            case wire.SendMasked():
                _assert_uniform(arrays)
            case _:
                assert not arrays
        if isinstance(asked, wire.Unmask):
            assert len(asked.contributors) >= 3
            asked_to_open[asked.sum].add(asked.contributors)
    assert asked_to_open
    assert all(len(groups) == 1 for groups in asked_to_open.values())


def _assert_has_no_count(message, classes):
    said = message.model_dump(exclude_defaults=True)
    if isinstance(message, messages.ClassList):
        assert set(said.pop("classes", ())) <= classes
    elif isinstance(message, wire.Report):
        batch = said.pop("sealed", {})
        assert batch.get("classes", {}).items() <= dict.fromkeys(classes, 0).items()
        assert not batch.keys() & {"held_out", "corrected", "taken_out"}
        assert all(len(base64.b64decode(copy)) in SEALED_SIZES for copy in said.pop("copies", {}).values())
    assert said.keys() <= {"abstains", "name", "version", "run", "ready", "waits", "steps", "retries"}


def _assert_uniform(arrays):
    """Unmasked, nearly every value would be within a 256th of 0, on one side or the other."""
    for array in arrays.values():
        top = array.reshape(-1) >> (8 * array.itemsize - 9)
        assert np.isin(top, (0, 511)).sum() <= 4 + array.size / 20
    if arrays:
        bits = np.unpackbits(np.concatenate([one.reshape(-1).view(np.uint8) for one in arrays.values()]))
        assert abs(bits.mean() - 0.5) < 3 / np.sqrt(bits.size)
