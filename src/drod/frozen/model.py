"""`model.safetensors`: a finished model of frozen encoders, which opens without its settings or data."""

from dataclasses import dataclass
from pathlib import Path

from drod.answers.rule import Rule
from drod.exchange.payload import prefixed, under
from drod.frozen.features import ENCODERS, Encoder
from drod.frozen.head import Head
from drod.privacy.fixed_point import Arrays
from drod.runs import ENCODERS_FOLDER, MODEL_FILE
from drod.runs.array_file import read_arrays, write_arrays

MODEL_FORMATS = (2, 6)
"""The last is written. 2 has no class means, and heads that are divided by their temperatures already."""


@dataclass(frozen=True)
class FrozenModel:
    encoders: tuple[Encoder, ...]
    """Largest first."""
    folder: Path
    """Holds their files."""
    heads: tuple[Head, ...]
    rules: tuple[Rule, ...]
    """One of each for each tier."""
    classes: tuple[str, ...]
    image_size: int
    resize: str
    intensity_range: tuple[float, ...]
    first_tier: int = 0
    """The fleet's number for the first head. It is above 0 only in a client's folder."""

    def tier_arrays(self, tier: int) -> Arrays:
        """One tier's head and rule, as they are stored, and sent to its clients."""
        return self.heads[tier].to_arrays() | self.rules[tier].to_arrays()


def write_model(folder: Path, model: FrozenModel) -> None:
    """The encoders' files must be in `folder` already."""
    header = {
        "encoders": ENCODERS.dump_python(model.encoders),
        "classes": model.classes,
        "image_size": model.image_size,
        "resize": model.resize,
        "intensity_range": model.intensity_range,
        "first_tier": model.first_tier,
    }
    arrays: Arrays = {}
    for tier in range(len(model.heads)):
        arrays |= prefixed(str(tier), model.tier_arrays(tier))
    write_arrays(folder / MODEL_FILE, MODEL_FORMATS[-1], header, arrays)


def read_model(path: Path) -> FrozenModel:
    """`path` is the model's file, with the folder of encoders beside it."""
    hint = "Delete it, and repeat the run's command to write it again."
    header, arrays = read_arrays(path, MODEL_FORMATS, hint)
    tiers = [own for tier in range(len(header["encoders"])) if (own := under(str(tier), arrays))]
    return FrozenModel(
        ENCODERS.validate_python(header["encoders"]),
        path.with_name(ENCODERS_FOLDER),
        tuple(map(Head.from_arrays, tiers)),
        tuple(map(Rule.from_arrays, tiers)),
        tuple(header["classes"]),
        header["image_size"],
        header["resize"],
        tuple(header["intensity_range"]),
        header.get("first_tier", 0),
    )
