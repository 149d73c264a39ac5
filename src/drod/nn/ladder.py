"""The shapes of a run's tiers, as they are stored with a model and sent to clients. It needs no PyTorch."""

from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Annotated

from pydantic import AfterValidator

from drod.nn.backbones import Backbone, Layout, find_backbone
from drod.nn.shape import Shape


@dataclass(frozen=True)
class Ladder:
    """A network at each tier's shape, largest first. The global model has the shape of tier 0."""

    network: Annotated[Backbone, AfterValidator(lambda read: find_backbone(read.name)(*astuple(read)))]
    """When read from JSON, its name picks its class."""
    shapes: tuple[Shape, ...]

    @cached_property
    def layouts(self) -> tuple[Layout, ...]:
        return tuple(self.network.layout(shape) for shape in self.shapes)
