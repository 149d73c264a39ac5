"""`model.safetensors`: a finished model that opens without its settings, plugins or data."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from drod.nn.ladder import Ladder
from drod.nn.model import GlobalModel
from drod.runs import MODEL_FILE
from drod.runs.model import model_file
from drod.trained.tensor_file import read_tensors, snapshot, write_tensors

MODEL_FORMATS = (1, 3, 5)
"""The last is written. 3 added a method's own classifiers, and 5 `Shape.side`. The frozen learner has 2."""


@dataclass(frozen=True)
class TrainedModel:
    model: GlobalModel
    classes: tuple[str, ...]
    resize: str
    """How images of another shape were brought to the network's size."""
    intensity_range: tuple[float, ...] = ()
    """The values of black and of white in images of more than 8 bits."""
    first_tier: int = 0
    """The fleet's number for the model's first tier. It is above 0 only in a client's folder."""

    @property
    def image_size(self) -> int:
        return self.model.ladder.network.image_size


def write_model(folder: Path, trained: TrainedModel) -> None:
    ladder = TypeAdapter(Ladder).dump_python(trained.model.ladder, mode="json")
    header = {
        "ladder": ladder,
        "classes": trained.classes,
        "resize": trained.resize,
        "intensity_range": trained.intensity_range,
        "first_tier": trained.first_tier,
    }
    write_tensors(folder / MODEL_FILE, MODEL_FORMATS[-1], header, snapshot(trained.model.to_tensors()))


def read_model(run: Path) -> TrainedModel:
    path = model_file(run)
    header, tensors = read_tensors(
        path, MODEL_FORMATS, "Delete it, and repeat the run's command to write it again."
    )
    ladder = TypeAdapter(Ladder).validate_python(header["ladder"])
    return TrainedModel(
        GlobalModel.from_tensors(ladder, tensors),
        tuple(header["classes"]),
        header["resize"],
        tuple(header.get("intensity_range", ())),
        header.get("first_tier", 0),
    )
