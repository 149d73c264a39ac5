"""Settings for the network."""

from typing import Annotated, Literal

from pydantic import Field

from drod.settings.section import Integer, Section


class ModelSettings(Section):
    backbone: Literal["resnet18", "resnet34", "resnet50"] = "resnet18"
    width: Annotated[Integer, Field(ge=1, le=65_536)] = 64
    stem: Literal["small", "imagenet"] = "small"
