"""`model.safetensors`: a finished model of frozen encoders, which opens without its settings or data."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from drod.frozen.features import ENCODERS, Encoder
from drod.frozen.head import Head
from drod.privacy.fixed_point import Arrays
from drod.results.schema import Calibration
from drod.runs import ENCODERS_FOLDER, MODEL_FILE
from drod.runs.array_file import read_arrays, write_arrays

MODEL_FORMAT = 2
"""The trained learner's file of the same name has 1 or 3."""


@dataclass(frozen=True)
class FrozenModel:
    encoders: tuple[Encoder, ...]
    """Largest first."""
    folder: Path
    """Holds their files."""
    heads: tuple[Head, ...]
    """One for each tier, already divided by its temperature."""
    calibrations: tuple[Calibration, ...]
    classes: tuple[str, ...]
    image_size: int
    resize: str
    intensity_range: tuple[float, ...]
    first_tier: int = 0
    """The fleet's number for the first head. It is above 0 only in a client's folder."""

    def tier_arrays(self, tier: int) -> Arrays:
        """One tier's head and calibration, as they are sent to its clients."""
        calibration = np.frombuffer(self.calibrations[tier].model_dump_json().encode(), np.uint8)
        return self.heads[tier].to_arrays() | {"calibration": calibration}


def read_tier_arrays(arrays: Arrays) -> tuple[Head, Calibration]:
    return Head.from_arrays(arrays), Calibration.model_validate_json(arrays["calibration"].tobytes())


def write_model(folder: Path, model: FrozenModel) -> None:
    """The encoders' files must be in `folder` already."""
    header = {
        "encoders": ENCODERS.dump_python(model.encoders),
        "calibrations": [calibration.model_dump() for calibration in model.calibrations],
        "classes": model.classes,
        "image_size": model.image_size,
        "resize": model.resize,
        "intensity_range": model.intensity_range,
        "first_tier": model.first_tier,
    }
    arrays: Arrays = {}
    for tier, head in enumerate(model.heads):
        arrays |= head.to_arrays(f"{tier}/")
    write_arrays(folder / MODEL_FILE, MODEL_FORMAT, header, arrays)


def read_model(path: Path) -> FrozenModel:
    """`path` is the model's file, with the folder of encoders beside it."""
    hint = "Delete it, and repeat the run's command to write it again."
    header, arrays = read_arrays(path, MODEL_FORMAT, hint)
    return FrozenModel(
        ENCODERS.validate_python(header["encoders"]),
        path.with_name(ENCODERS_FOLDER),
        tuple(Head.from_arrays(arrays, f"{tier}/") for tier in range(len(header["calibrations"]))),
        tuple(map(Calibration.model_validate, header["calibrations"])),
        tuple(header["classes"]),
        header["image_size"],
        header["resize"],
        tuple(header["intensity_range"]),
        header.get("first_tier", 0),
    )
