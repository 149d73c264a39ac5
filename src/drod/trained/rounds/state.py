"""The server's state between rounds, which a checkpoint stores."""

from dataclasses import dataclass, field
from typing import Self

import torch

from drod.nn.ladder import Ladder
from drod.nn.model import GlobalModel
from drod.nn.tensors import Tensors, by_prefix, prefixed, under


@dataclass
class ServerState:
    model: GlobalModel
    previous: GlobalModel | None = None
    """The teacher: the previous task's final model, or the pretrained one if the method `imitates_start`."""
    companions: dict[str, Tensors] = field(default_factory=dict)
    """The continual method's tensors, in global coordinates."""
    memory: Tensors = field(default_factory=dict)
    """The server rule's tensors."""
    task: int = 0
    round: int = 0
    """The next round to run is this one of that task."""
    elapsed: int = 0
    shared: Tensors = field(default_factory=dict)
    """What client rules send to the clients, in global coordinates and named as in `Extras`."""
    rules: Tensors = field(default_factory=dict)
    """The arrays of each tier's rule for its answers, under the tier's number, once the last task is over."""

    def to_tensors(self) -> Tensors:
        tensors = prefixed("model", self.model.to_tensors()) | prefixed("memory", self.memory)
        tensors |= prefixed("shared", self.shared) | prefixed("rules", self.rules)
        tensors["position"] = torch.tensor([self.task, self.round, self.elapsed])
        if self.previous:
            tensors |= prefixed("previous", self.previous.to_tensors())
        for name, companion in self.companions.items():
            tensors |= prefixed(f"companions/{name}", companion)
        return tensors

    @classmethod
    def from_tensors(cls, ladder: Ladder, tensors: Tensors) -> Self:
        previous = under("previous", tensors)
        task, round, elapsed = tensors["position"].tolist()
        return cls(
            GlobalModel.from_tensors(ladder, under("model", tensors)),
            GlobalModel.from_tensors(ladder, previous) if previous else None,
            by_prefix(under("companions", tensors)),
            under("memory", tensors),
            task,
            round,
            elapsed,
            under("shared", tensors),
            under("rules", tensors),
        )
