"""Reads an entry of `model.encoders`: a timm name or an ONNX file, with the size of its input."""

import re
from typing import NamedTuple

SMALLEST_SIZE, LARGEST_SIZE = 4, 1024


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
