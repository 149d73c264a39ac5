"""An ONNX file that drod has exported, as a model of one tier."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from drod._utils.errors import DrodError
from drod._utils.extras import require_extra
from drod._utils.files import require_format
from drod._utils.machine import usable_cores
from drod._utils.onnx_session import INPUT, open_session, with_features
from drod._utils.sizes import LARGEST_SIZE
from drod.answers.output import Answers, Outputs, checks_answers, read_output
from drod.data.dataset import Images
from drod.runs.model import Floats, input_batches, joined

EXPORT_FORMAT = 1

# Protobuf's own limit.
_MAX_FILE_BYTES = 2**31


class ExportedModel:
    tiers = 1

    def __init__(self, path: Path) -> None:
        require_extra("onnxruntime", "An ONNX file")
        self._session = _open(path)
        self._metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        if "drod_format" not in self._metadata:
            raise DrodError(f"{path} was not written by drod export, so its classes are not known.")
        require_format(path, self._metadata["drod_format"], EXPORT_FORMAT)

        def read(
            field: str, parse: Callable[[str], Any], is_valid: Callable[[Any], bool], default: str = ""
        ) -> Any:
            # Importing pydantic would take longer than the prediction.
            with suppress(ValueError, TypeError, RecursionError):
                if is_valid(value := parse(self._metadata.get(field, default))):
                    return value
            raise DrodError(f"The metadata {field} of {path} is damaged. Export the model again.")

        self.classes: tuple[str, ...] = tuple(read("classes", json.loads, _is_list_of(str)))
        self.image_size: int = read("image_size", int, lambda side: 1 <= side <= LARGEST_SIZE)
        self.resize: str = read("resize", str, lambda name: name in ("crop", "pad", "stretch"))
        self.intensity_range: tuple[float, ...] = tuple(read("intensity_range", json.loads, _is_range, "[]"))
        self.first_tier: int = read("tier", int, lambda tier: tier >= 0)
        self.version: int = read("version", int, lambda version: version >= 0, "0")
        for field in ("threshold", "unknown_below") if checks_answers(self._metadata) else ():
            read(field, float, lambda level: not math.isnan(level))
        side = self.image_size
        inputs = [(one.name, one.shape[1:]) for one in self._session.get_inputs()]
        if (inputs, self._session.get_outputs()[0].shape[1:]) != (
            [(INPUT, [3, side, side])],
            [len(self.classes)],
        ):
            raise DrodError(f"The graph of {path} does not fit its metadata. Export the model again.")
        self.checks = checks_answers(self._metadata)

    def answers(self, images: Images, cache: bool = True) -> tuple[Answers, Floats]:
        """A file of drod 0.1 may have no features. Its logits then stand in for them."""
        batches = (self._session.run(None, {INPUT: inputs}) for inputs in input_batches(images))
        output, features = joined(Outputs(outputs[0], outputs[-1]) for outputs in batches)
        return read_output(output, self._metadata), features


def _is_list_of(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(type(entry) in kinds for entry in value)


def _is_range(value: Any) -> bool:
    return _is_list_of(int, float)(value) and len(value) in (0, 2)


def _open(path: Path) -> Any:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise DrodError(f"{path} is over {_MAX_FILE_BYTES >> 30} GiB, the limit for an ONNX file.")
    content = with_features(path)
    try:
        try:
            return open_session(content, usable_cores())
        except Exception:  # ONNX Runtime's errors have no common class
            return open_session(path.read_bytes(), usable_cores())
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise DrodError(
            f"{path} is not a model that drod can run ({cause}). "
            "Give a run's folder, a client's folder, or a file from drod export."
        ) from error
