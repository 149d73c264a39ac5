"""`model.safetensors`: a finished model that opens without its settings, plugins or data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from drod.answers.rule import Rule
from drod.exchange.payload import prefixed, to_arrays, under
from drod.nn.ladder import Ladder
from drod.nn.model import GlobalModel, TierModel
from drod.runs import MODEL_FILE
from drod.runs.model import model_file
from drod.trained.messages import to_tensors
from drod.trained.tensor_file import read_tensors, snapshot, write_tensors

MODEL_FORMATS = (1, 3, 5)
"""The last is written. 3 added a method's own classifiers, and 5 `Shape.side` and the rules."""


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
    rules: Mapping[int, Rule] = field(default_factory=dict)
    stand_ins: Mapping[int, int] = field(default_factory=dict)
    """For a tier that was clearly worse than a smaller one, that one."""

    def tier_model(self, index: int) -> TierModel:
        return self.model.tier_model(self.stand_ins.get(index, index))

    def rule(self, index: int) -> Rule:
        return self.rules.get(index, Rule())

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
        "stand_ins": list(trained.stand_ins.items()),
    }
    tensors = trained.model.to_tensors()
    for tier, rule in trained.rules.items():
        tensors |= to_tensors(prefixed(str(tier), rule.to_arrays()))
    write_tensors(folder / MODEL_FILE, MODEL_FORMATS[-1], header, snapshot(tensors))


def read_model(run: Path) -> TrainedModel:
    path = model_file(run)
    header, tensors = read_tensors(
        path, MODEL_FORMATS, "Delete it, and repeat the run's command to write it again."
    )
    ladder = TypeAdapter(Ladder).validate_python(header["ladder"])
    arrays = to_arrays(tensors)
    return TrainedModel(
        GlobalModel.from_tensors(ladder, tensors),
        tuple(header["classes"]),
        header["resize"],
        tuple(header.get("intensity_range", ())),
        header.get("first_tier", 0),
        {tier: Rule.from_arrays(under(str(tier), arrays)) for tier in range(len(ladder.shapes))},
        dict(header.get("stand_ins", ())),
    )
