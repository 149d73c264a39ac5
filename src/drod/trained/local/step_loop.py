"""The step loop: one optimiser step for each batch, on the tier that was drawn for it.

`trainer.py` has the step itself, and `client.py` prepares the batches and the tiers.
"""

import threading
from collections.abc import Iterable
from concurrent.futures import CancelledError

from torch import Tensor

from drod.methods.continual import Batch
from drod.trained.local.trainer import Trainer


def run_steps(
    trainer: Trainer, tiers: list[int], batches: Iterable[Batch], stopping: threading.Event
) -> float:
    """Train on `batches`, and return the mean loss. Raises `CancelledError` once `stopping` is set."""
    total: Tensor | float = 0.0
    for tier, batch in zip(tiers, batches, strict=True):
        if stopping.is_set():
            raise CancelledError
        total = total + trainer.step(tier, batch)
    return float(total) / len(tiers)
