"""`train.prior_correction`: add each class's log frequency to its logit, so that rare classes hold up."""

import numpy as np

# Keeps the log finite for a class that a client does not have.
_SMALLEST_PRIOR = 1e-8


def log_prior(new: np.ndarray, replayed: np.ndarray, classes: int, enabled: bool) -> np.ndarray:
    """The log of each class's share of the `new` labels plus its share of the `replayed`; or zeros."""
    prior = np.zeros(classes, dtype=np.float32)
    if not enabled:
        return prior
    for labels in (new, replayed):
        prior += np.bincount(labels, minlength=classes) / max(1, len(labels))
    return np.log(np.maximum(prior, _SMALLEST_PRIOR))
