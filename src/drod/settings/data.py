"""Settings for reading images and splitting them into tasks and clients."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from drod.settings.section import BelowOne, Count, CountOrZero, Integer, Number, Positive, Section

READER_KEY = "data.reader"
READING_KEYS = (
    *("data.layout", "data.class_level", "data.path_column", "data.group_column"),
    *("data.max_skipped", "data.near_copies", READER_KEY),
)
"""They concern one source, and not how its images look to the model."""

NO_GROUPS = "none"


def _check_range(values: tuple[float, ...]) -> tuple[float, ...]:
    if values and (len(values) != 2 or values[0] >= values[1]):
        raise ValueError("should be the values of black and of white, such as [29000, 29500]")
    return values


class DataSettings(Section):
    source: Annotated[str, Field(min_length=1)] = "cifar100"
    extends: str = ""
    """A finished run's folder. If it is set, training continues from that run on the new data."""
    layout: Literal["auto", "table", "folders", "sites", "names"] = "auto"
    """Where the labels of a folder of images come from."""
    class_level: CountOrZero = 0
    """Which level of nested folders holds the classes, from 1. With 0 it is the first, unless in doubt."""
    label_column: str = ""
    path_column: str = ""
    group_column: str = ""
    """The column that says which images belong together. If it is empty, drod seeks such groups itself."""
    max_skipped: Annotated[Number, Field(ge=0, le=1)] = 0.1
    """The share of images that may be unreadable, missing or unlabelled before reading stops."""
    near_copies: Literal["group", "ignore"] = "group"
    reader: Literal[1, 2] = 2
    """The version of the rules that choose and hold out images. A stored run keeps its own."""
    intensity_range: Annotated[tuple[Number, ...], AfterValidator(_check_range)] = ()
    """The values shown as black and as white, in images of more than 8 bits."""
    image_size: Annotated[Integer, Field(ge=4, le=1024)] = 32
    resize: Literal["crop", "pad", "stretch"] = "crop"
    tasks: Count | Annotated[tuple[Count, ...], Field(min_length=1)] = 10
    class_order: Literal["shuffled"] | tuple[str, ...] = "shuffled"
    scenario: Literal["class", "domain"] = "class"
    """What a task brings: new classes, or a new domain of the same classes."""
    domain_order: Literal["shuffled"] | tuple[str, ...] = "shuffled"
    blur: BelowOne = 0.0
    """The share of each task's training images that come in the other tasks instead."""
    task_order: Literal["shared", "per_client"] = "shared"
    partition: Literal["iid", "dirichlet", "natural"] = "iid"
    alpha: Positive = 0.5
    validation: BelowOne = 0.0
    crop_padding: CountOrZero = 4
    crop: Literal["shift", "zoom"] = "shift"
    """Whether a random crop comes from the image with a black border, or from inside the image."""
    flip: bool = True

    @property
    def mixes_tasks(self) -> bool:
        """Whether any class can come at any time, so that all tasks are scored from the first on."""
        return self.blur > 0 or self.task_order == "per_client"
