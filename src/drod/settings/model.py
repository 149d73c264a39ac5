"""Settings for the network."""

from typing import Annotated, Literal

from pydantic import Field

from drod.settings.section import Integer, Section

BACKBONE_NAMES = ["resnet18", "resnet34", "resnet50"]
"""The keys of `drod.nn.backbones.BACKBONES`, which settings cannot import."""


class ModelSettings(Section):
    backbone: str = "resnet18"
    width: Annotated[Integer, Field(ge=1, le=65_536)] = 64
    stem: Literal["small", "imagenet"] = "small"
    pretrained: str = ""
    """Weights in timm's layout to start from: a name on the Hugging Face hub, or a .safetensors file."""
    reorder: bool = True
    """Whether a pretrained network's channels are first sorted by importance."""
