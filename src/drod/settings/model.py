"""Settings for the network, or for the frozen encoders."""

import re
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from drod._utils.sizes import LARGEST_SIZE, SMALLEST_SIZE
from drod.settings.fleet import MAX_TIERS
from drod.settings.section import Integer, Number, Section

DEFAULT_WEIGHTS = "timm/mobilenetv2_100.ra_in1k"
"""What a run that chooses its own settings starts from, for photos."""


class EncoderSpec(NamedTuple):
    source: str
    size: int | None
    """None for a file that says its own."""

    @property
    def is_file(self) -> bool:
        return self.source.lower().endswith(".onnx")


def parse_encoder(text: str) -> EncoderSpec:
    match = re.fullmatch(r"(.*?)(?:\s*@\s*([0-9]{1,9}))?", text.strip(), re.DOTALL)
    assert match
    spec = EncoderSpec(match[1], int(match[2]) if match[2] else None)
    if not spec.is_file:
        spec = spec._replace(source=spec.source.removeprefix("timm/"))  # as the hub spells it
        if not (spec.size is not None and re.fullmatch(r"\w[\w.-]{0,150}", spec.source, re.ASCII)):
            raise ValueError(
                f"model.encoders cannot take {text!r}. Give a timm name with a size, as in "
                "mobilenetv3_small_100.lamb_in1k@128, or a file that ends in .onnx"
            )
    if spec.size is not None and not SMALLEST_SIZE <= spec.size <= LARGEST_SIZE:
        raise ValueError(
            f"model.encoders cannot take {text!r}: a size is from {SMALLEST_SIZE} to {LARGEST_SIZE} pixels"
        )
    return spec


class ModelSettings(Section):
    backbone: str = "resnet18"
    width: Annotated[Integer, Field(ge=1, le=65_536)] = 64
    stem: Literal["small", "imagenet"] = "small"
    pretrained: str = ""
    """Weights in timm's layout to start from: a name on the Hugging Face hub, or a .safetensors file."""
    reorder: bool = True
    """Whether a pretrained network's channels are first sorted by importance."""
    encoders: Annotated[tuple[str, ...], Field(max_length=MAX_TIERS)] = ()
    """One pretrained encoder for each tier, largest first. With these, only a linear head is learnt."""
    penalty: Annotated[Number, Field(ge=1e-3, le=1e9)] = 1.0
    """The ridge penalty of that head."""
    sure_accuracy: Annotated[Number, Field(gt=0, le=1)] = 0.95
    """The share of the answers that count as sure which must be right."""
    calibrate: bool = False
    """Whether a trained model learns to tell sure and unknown answers, as frozen encoders always do."""

    @model_validator(mode="after")
    def _check_encoders(self) -> Self:
        specs = [parse_encoder(text) for text in self.encoders]
        if len(set(specs)) < len(specs):
            raise ValueError("model.encoders repeats an encoder. A tier runs the smaller tiers' as well")
        return self
