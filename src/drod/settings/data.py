"""Settings for reading images and splitting them into tasks and clients."""

from typing import Annotated, Literal

from pydantic import Field

from drod.settings.section import BelowOne, Count, CountOrZero, Integer, Positive, Section


class DataSettings(Section):
    source: Annotated[str, Field(min_length=1)] = "cifar100"
    extends: str = ""
    """A finished run's folder. If it is set, training continues from that run on the new data."""
    label_column: str = ""
    image_size: Annotated[Integer, Field(ge=4, le=1024)] = 32
    resize: Literal["crop", "pad", "stretch"] = "crop"
    tasks: Count | Annotated[tuple[Count, ...], Field(min_length=1)] = 10
    class_order: Literal["shuffled"] | tuple[str, ...] = "shuffled"
    partition: Literal["iid", "dirichlet", "natural"] = "iid"
    alpha: Positive = 0.5
    validation: BelowOne = 0.0
    crop_padding: CountOrZero = 4
    flip: bool = True
