"""The messages between server and clients: a few numbers and named tensors. They need no PyTorch."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from drod.methods.clock import Classes, Clock
from drod.nn.tensors import Tensors

Kind = Literal["train", "recalibrate", "answer", "close"]


@dataclass(frozen=True)
class Request:
    kind: Kind
    client: int
    clock: Clock
    classes: Classes
    tier: int
    """The tier whose model is in `tensors`. It is never above the client's own."""
    tensors: Tensors = field(default_factory=dict)
    """By kind:

    - train: `weights/`, `statistics/TIER/`, and for some methods `teacher/` and `companions/NAME/`.
    - recalibrate: `weights/`.
    - answer: `weights/`, `statistics/` and `question/`.
    - close: none. The task is over, and a balanced buffer takes its share of it.
    """
    threshold: float = 0.0
    """Weights of a smaller magnitude are masked in training."""


@dataclass(frozen=True)
class Reply:
    examples: int
    """How many images the reply was computed from. With none, it holds no tensors."""
    tensors: Tensors = field(default_factory=dict)
    """By kind:

    - train: `weights/`, `statistics/TIER/` for each tier that was run, and for some schemes `owned`.
    - recalibrate: each BatchNorm's statistics.
    - answer: whatever the continual method returns.
    """
    loss: float = 0.0
    """The mean over the steps."""


Transport = Callable[[Iterable[Request]], Iterator[tuple[Request, Reply]]]
"""Delivers requests, and yields the replies in the same order, whichever came first."""
