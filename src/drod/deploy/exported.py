"""An ONNX file that drod has exported, as a model of one tier."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, Json, ValidationError

from drod._utils.errors import DrodError
from drod._utils.extras import require_extra
from drod._utils.files import require_format
from drod._utils.machine import usable_cores
from drod._utils.onnx_session import INPUT, open_session, with_features
from drod.answers.rule import Answers, Outputs, checks_answers, read_output
from drod.data.dataset import Images
from drod.runs.model import Floats, input_batches, joined
from drod.settings.model import LARGEST_SIZE

EXPORT_FORMAT = 1

# Protobuf's own limit.
_MAX_FILE_BYTES = 2**31


class _Metadata(BaseModel):
    classes: Json[tuple[str, ...]]
    image_size: Annotated[int, Field(ge=1, le=LARGEST_SIZE)]
    resize: Literal["crop", "pad", "stretch"]
    intensity_range: Json[tuple[()] | tuple[float, float]] = ()
    tier: Annotated[int, Field(ge=0)]
    version: int = 0
    threshold: float = 0
    unknown_below: float = 0


class ExportedModel:
    tiers = 1

    def __init__(self, path: Path) -> None:
        require_extra("onnxruntime", "An ONNX file")
        self._session = _open(path)
        self._metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        if "drod_format" not in self._metadata:
            raise DrodError(f"{path} was not written by drod export, so its classes are not known.")
        require_format(path, self._metadata["drod_format"], EXPORT_FORMAT)
        try:
            metadata = _Metadata.model_validate(self._metadata)
        except ValidationError as error:
            field = error.errors()[0]["loc"][0]
            raise DrodError(f"The metadata {field} of {path} is damaged. Export the model again.") from error
        side = metadata.image_size
        inputs = [(one.name, one.shape[1:]) for one in self._session.get_inputs()]
        if (inputs, self._session.get_outputs()[0].shape[1:]) != (
            [(INPUT, [3, side, side])],
            [len(metadata.classes)],
        ):
            raise DrodError(f"The graph of {path} does not fit its metadata. Export the model again.")
        self.classes = metadata.classes
        self.image_size = side
        self.resize: str = metadata.resize
        self.intensity_range: tuple[float, ...] = metadata.intensity_range
        self.first_tier = metadata.tier
        self.version = metadata.version
        self.checks = checks_answers(self._metadata)

    def answers(self, images: Images, cache: bool = True) -> tuple[Answers, Floats]:
        """A file of drod 0.1 may have no features. Its logits then stand in for them."""
        batches = (self._session.run(None, {INPUT: inputs}) for inputs in input_batches(images))
        output, features = joined(Outputs(outputs[0], outputs[-1]) for outputs in batches)
        return read_output(output, self._metadata), features


def _open(path: Path) -> Any:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise DrodError(f"{path} is over {_MAX_FILE_BYTES >> 30} GiB, the limit for an ONNX file.")
    content = path.read_bytes()
    try:
        try:
            return open_session(with_features(content), usable_cores())
        except Exception:  # ONNX Runtime's errors have no common class
            return open_session(content, usable_cores())
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise DrodError(
            f"{path} is not a model that drod can run ({cause}). "
            "Give a run's folder, a client's folder, or a file from drod export."
        ) from error
