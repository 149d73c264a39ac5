"""Running and exporting the tiers of frozen encoders."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from drod._utils.errors import DrodError
from drod._utils.extras import require_extra
from drod._utils.machine import usable_cores
from drod._utils.onnx_session import INPUT, OUTPUT, open_session
from drod.answers.likeness import blank_frames, class_means, class_totals
from drod.answers.output import Outputs
from drod.answers.rule import Rule
from drod.data.dataset import Images, Integers
from drod.frozen.features import (
    Extractor,
    encoder_file,
    encoders_for,
    read_encoder,
)
from drod.frozen.model import FrozenModel, read_model
from drod.privacy.fixed_point import Arrays
from drod.runs.model import Floats, input_batches

_FEWEST_TO_ROUND = 1024


def open_model(path: Path) -> "FrozenTiers":
    return FrozenTiers(path)


class FrozenTiers:
    """The `Model` of frozen encoders."""

    def __init__(self, path: Path) -> None:
        require_extra("onnxruntime", "A frozen encoder")
        self._model = model = read_model(path)
        self.classes = model.classes
        self.image_size = model.image_size
        self.resize = model.resize
        self.intensity_range = model.intensity_range
        self.tiers = len(model.heads)
        self.first_tier = model.first_tier
        self._extractor = Extractor(model.encoders, model.folder, usable_cores())

    def tier(self, index: int) -> "_Tier":
        return _Tier(self._model, index, self._extractor)

    def tier_arrays(self, index: int) -> Arrays:
        return self._model.tier_arrays(index)

    def encoder_files(self, index: int) -> list[Path]:
        return [encoder_file(self._model.folder, encoder) for encoder in self._model.encoders[index:]]

    def check_format(self, kind: str) -> None:
        if kind != "onnx":
            raise DrodError(
                f"Frozen encoders are ONNX files, so they cannot be exported as {kind}. Use onnx."
            )
        require_extra("onnx", "Exporting to ONNX")


class _Tier:
    def __init__(self, model: FrozenModel, index: int, extractor: Extractor) -> None:
        self._model = model
        self._head = model.heads[index]
        self._extractor = extractor
        self.rule = model.rules[index]

    def outputs(self, images: Images, cache: bool = True) -> Outputs:
        width = self._head.width
        extractor = self._extractor
        if cache:
            features = extractor.features_of(width, images)
        else:
            features = np.concatenate([extractor.uncached(width, inputs) for inputs in input_batches(images)])
        return self._head.outputs(features)

    def rule_from(self, features: Floats, labels: Integers) -> Rule:
        _, sums, _ = class_totals(features, labels, len(self._model.classes))
        return Rule(means=class_means([sums], self.outputs(blank_frames(self._model.image_size)).features))

    def write(
        self, path: Path, kind: str, metadata: dict[str, str], int8: Iterator[Floats] | None
    ) -> Callable[[Floats], Floats]:
        import onnx

        from drod.answers.graph import append_rule
        from drod.frozen import graphs
        from drod.runs.int8_weights import round_weights
        from drod.runs.portable_onnx import make_portable

        model = self._model
        head = self._head
        used = encoders_for(model.encoders, head.width)
        parts = [onnx.load_model_from_string(read_encoder(model.folder, encoder)) for encoder in used]
        joined = graphs.with_head(parts, head.weights, head.bias, model.image_size)
        if int8 is not None:
            round_weights(joined, _FEWEST_TO_ROUND)
        make_portable(joined)
        append_rule(joined, self.rule)
        own = {
            "encoders": json.dumps(
                {Path(encoder.name).name: encoder.licence or None for encoder in used}, ensure_ascii=False
            ),
        }
        onnx.helper.set_model_props(joined, metadata | own)
        content = joined.SerializeToString()
        path.write_bytes(content)
        session = open_session(content, usable_cores())
        return lambda inputs: session.run([OUTPUT], {INPUT: inputs})[0]
