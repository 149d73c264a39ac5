"""One tier as a self-contained PyTorch module, for evaluation, prediction and export."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from drod._utils.extras import require_extra
from drod.answers.likeness import class_totals, marking_blanks, weighted_means
from drod.answers.output import Outputs
from drod.answers.rule import UNCALIBRATED, Rule
from drod.data.dataset import Images, Integers
from drod.exchange.payload import to_arrays
from drod.nn.backbones import CLASSES
from drod.nn.engine import TorchKernels
from drod.nn.model import TierModel
from drod.nn.preprocessing import MEAN, STD
from drod.privacy.fixed_point import Arrays
from drod.runs.model import Floats, input_batches, joined
from drod.trained.model import read_model

STAND_IN = "stand_in"
"""Among a tier's arrays: the number of the smaller tier whose shape they have, if they are a stand-in's."""


class Classifier(nn.Module):
    """RGB images [N, 3, S, S] in [0, 1] to scores [N, classes] and features [N, features]."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: TierModel) -> None:
        super().__init__()
        self._wiring = model.layout.wiring
        self.classes = model.layout.widths[CLASSES]
        self.register_buffer("mean", torch.tensor(MEAN)[:, None, None])
        self.register_buffer("std", torch.tensor(STD)[:, None, None])
        # The smaller tiers' exits are for training alone.
        *inner, _ = model.layout.wiring.exits
        unused = tuple(f"{head.name}." for head in inner)
        self._buffer_names = {
            name: name.replace(".", "_") for name in model.folded if not name.startswith(unused)
        }
        for name, buffer_name in self._buffer_names.items():
            # Copied, because a view would take the whole global tensor into an exported file.
            self.register_buffer(buffer_name, model.folded[name].clone(memory_format=torch.contiguous_format))
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        folded = {name: getattr(self, buffer_name) for name, buffer_name in self._buffer_names.items()}
        features = self._wiring.features(folded, (images - self.mean) / self.std, TorchKernels(), None, False)
        return self._wiring.classify(folded, features)[-1], features[-1]

    @torch.no_grad()
    def outputs(self, inputs: Floats) -> Outputs:
        scores, features = self(images := torch.from_numpy(inputs))
        return Outputs(scores.numpy(), marking_blanks(features, images).numpy())


class _WithRule(nn.Module):
    """The same images to an export's logits."""

    def __init__(self, classifier: Classifier, rule: Rule) -> None:
        super().__init__()
        self.classifier = classifier
        self._rule = rule

    def forward(self, images: Tensor) -> Tensor:
        scores, features = self.classifier(images)
        logits: Tensor = self._rule.output(scores, marking_blanks(features, images), torch)
        return logits


def open_model(path: Path) -> "TrainedTiers":
    return TrainedTiers(path)


class TrainedTiers:
    """The `Model` of the trained learner."""

    def __init__(self, path: Path) -> None:
        self.trained = trained = read_model(path)
        self.classes = trained.classes
        self.image_size = trained.image_size
        self.resize = trained.resize
        self.intensity_range = trained.intensity_range
        self.tiers = len(trained.model.tiers)
        self.first_tier = trained.first_tier

    def tier(self, index: int) -> "_Tier":
        return _Tier(Classifier(self.trained.tier_model(index)), self.trained.rule(index), self.image_size)

    def tier_arrays(self, index: int) -> Arrays:
        trained = self.trained
        arrays = to_arrays(trained.tier_model(index).to_tensors()) | trained.rule(index).to_arrays()
        return arrays | ({STAND_IN: np.array(trained.stand_ins[index])} if index in trained.stand_ins else {})

    def encoder_files(self, index: int) -> list[Path]:
        return []

    def check_format(self, kind: str) -> None:
        if kind == "onnx":
            require_extra("onnx", "Exporting to ONNX")


class _Tier:
    def __init__(self, classifier: Classifier, rule: Rule, image_size: int) -> None:
        self.rule = rule
        self._classifier = classifier
        self._image_size = image_size

    def outputs(self, images: Images, cache: bool = True) -> Outputs:
        return joined(map(self._classifier.outputs, input_batches(images)))

    def rule_from(self, features: Floats, labels: Integers) -> Rule:
        return Rule(UNCALIBRATED, *weighted_means(*class_totals(features, labels, self._classifier.classes)))

    def write(
        self, path: Path, kind: str, metadata: dict[str, str], int8: Iterator[Floats] | None
    ) -> Callable[[Floats], Floats]:
        if kind == "pt2":
            write_pt2(trace(_WithRule(self._classifier, self.rule), self._image_size), metadata, path)
            return open_pt2(path)
        from drod.trained.onnx_file import open_onnx, write_onnx

        write_onnx(trace(self._classifier, self._image_size), self.rule, metadata, path, int8)
        return open_onnx(path)


def trace(model: torch.nn.Module, image_size: int) -> ExportedProgram:
    example = torch.zeros(2, 3, image_size, image_size)  # a batch of one would be taken for a constant
    program = torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim("N")},))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds paths of the exporting machine
    return program


def write_pt2(program: ExportedProgram, metadata: dict[str, str], path: Path) -> None:
    # Through memory, because a write that fails inside PyTorch's archive writer aborts the process.
    content = io.BytesIO()
    torch.export.save(program, content, extra_files=metadata)
    path.write_bytes(content.getbuffer())


def open_pt2(path: Path) -> Callable[[Floats], Floats]:
    """Load `path` as a function from inputs to logits. Only for a file just written: loading can run code."""
    with path.open("rb") as file:
        module = torch.export.load(file).module()
    return lambda inputs: module(torch.from_numpy(inputs)).detach().numpy()
