"""Opens whatever a user gives as a model: a run, a client's folder, a published folder or an ONNX file."""

import importlib.util
import os
from pathlib import Path
from typing import NamedTuple, Protocol

from drod._utils.errors import DrodError
from drod.answers.output import Answers
from drod.data.dataset import Images
from drod.deploy.exported import ExportedModel
from drod.runs import MODEL_FILE, ONNX_FILE, RUNS_FOLDER
from drod.runs.model import Description, Floats, Model, Tier, model_file, tier_index

# A watching client writes its ONNX file just after its model. One that is older was left by a past service.
_SECONDS_BETWEEN_FILES = 60


class Answerer(Protocol):
    """One tier, with its rule."""

    @property
    def checks(self) -> bool:
        """Whether it can tell unknown and sure answers."""

    def answers(self, images: Images, cache: bool = True) -> tuple[Answers, Floats]:
        """For uint8 [N, S, S, 3], with the features [N, D]. `cache` is as in `Tier.outputs`."""


class _StoredTier(NamedTuple):
    tier: Tier

    @property
    def checks(self) -> bool:
        return self.tier.rule.checks

    def answers(self, images: Images, cache: bool = True) -> tuple[Answers, Floats]:
        outputs = self.tier.outputs(images, cache)
        return self.tier.rule.answers(outputs), outputs.features


class OpenedModel:
    def __init__(self, given: Path) -> None:
        path = file_to_open(given)
        self._model: ExportedModel | Model = ExportedModel(path) if is_export(path) else _open_stored(path)

    @property
    def description(self) -> Description:
        return self._model

    @property
    def version(self) -> int:
        """Its number in a fleet that stays up, or else 0."""
        return self._model.version if isinstance(self._model, ExportedModel) else 0

    def tier(self, number: int) -> Answerer:
        """`number` is as a user gives it."""
        index = tier_index(self._model, number)
        return self._model if isinstance(self._model, ExportedModel) else _StoredTier(self._model.tier(index))


def _open_stored(path: Path) -> Model:
    from drod.learners import open_model  # slow to import, and an export does without it

    return open_model(path)


def file_to_open(given: Path) -> Path:
    """A client's own ONNX file comes first, since it needs no PyTorch and knows its version."""
    exported, stored = given / ONNX_FILE, given / MODEL_FILE
    if not os.path.isfile(exported):  # noqa: PTH113 (Path's own raises for a name that is too long)
        return model_file(given)
    if not stored.is_file():
        return exported
    is_current = stored.stat().st_mtime - exported.stat().st_mtime < _SECONDS_BETWEEN_FILES
    is_of_client = (given / RUNS_FOLDER).is_dir()
    return exported if is_of_client and is_current and importlib.util.find_spec("onnxruntime") else stored


def is_export(path: Path) -> bool:
    """A file of tensors has its JSON header after eight bytes, and a pt2 file is a zip archive."""
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(b"PK\x03\x04"):
        raise DrodError(
            f"drod opens no pt2 file, such as {path}, since loading one can run code. Export as onnx."
        )
    return path.suffix != ".safetensors" and start[8:] != b"{"
