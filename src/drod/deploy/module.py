"""One tier as an ordinary PyTorch module, whose weights can be trained further."""

from operator import attrgetter
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from drod._utils.errors import DrodError
from drod._utils.files import Source, as_path
from drod.data.pixels import UnreadableError, decode, from_pillow
from drod.learners import open_model
from drod.nn.engine import TorchKernels
from drod.nn.model import TierModel, training_pass
from drod.nn.preprocessing import MEAN, STD
from drod.runs.model import tier_index
from drod.trained.export import TrainedTiers


class Network(nn.Module):
    """RGB images [N, 3, S, S] in [0, 1] to logits [N, classes], in the order of `classes`.

    `layers` has the parameters under the backbone's names, and each BatchNorm's `running` mean and variance.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, model: TierModel, trained: TrainedTiers) -> None:
        super().__init__()
        self.classes = trained.classes
        self.image_size = trained.image_size
        self._layout = model.layout
        self._reading = (trained.resize, trained.intensity_range)
        self._weights = tuple(model.weights)
        self._statistics = tuple(model.statistics)
        self.register_buffer("mean", torch.tensor(MEAN)[:, None, None])
        self.register_buffer("std", torch.tensor(STD)[:, None, None])
        self.layers = nn.Module()
        # The smaller tiers' exits get no gradient here, so an optimiser should not see them.
        unused = tuple(f"{head.name}." for head in model.layout.wiring.exits[:-1])
        running = {f"{name}.running": tensor for name, tensor in model.statistics.items()}
        for name, view in (model.weights | running).items():
            # Copied, because a view would take the whole global tensor into a saved file.
            layer, leaf = self._place(name)
            tensor = view.clone(memory_format=torch.contiguous_format)
            if name in running or name.startswith(unused):
                layer.register_buffer(leaf, tensor)
            else:
                layer.register_parameter(leaf, nn.Parameter(tensor))
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        if images.dim() != 4 or images.shape[1] != 3 or not images.is_floating_point():
            raise DrodError(
                f"The model takes float images [N, 3, {self.image_size}, {self.image_size}] in [0, 1], and "
                f"not {images.dtype} {list(images.shape)}. Its preprocess makes one from a picture."
            )
        weights = {name: attrgetter(name)(self.layers) for name in self._weights}
        statistics = {name: attrgetter(name)(self.layers).running for name in self._statistics}
        images = (images - self.mean) / self.std
        if self.training:
            return training_pass(self._layout, weights, statistics, images, TorchKernels())[-1]
        return TierModel(self._layout, weights, statistics).logits(images, TorchKernels())

    def preprocess(self, image: Image.Image | Source) -> Tensor:
        """A PIL image or a file as [3, S, S] in [0, 1], read as the run read its own."""
        try:
            picture = from_pillow(image) if isinstance(image, Image.Image) else as_path(image)
            square, _ = decode(picture, self.image_size, *self._reading)
        except UnreadableError as error:
            raise DrodError(f"Cannot read {image}: it is {error}.") from error
        return torch.tensor(square).permute(2, 0, 1) / 255

    def _place(self, name: str) -> tuple[nn.Module, str]:
        """The module that holds the tensor `name`, made if need be, and the tensor's name there."""
        *path, leaf = name.split(".")
        layer = self.layers
        for part in path:
            if part not in dict(layer.named_children()):
                layer.add_module(part, nn.Module())
            layer = layer.get_submodule(part)
        return layer, leaf


def load_network(run: Path, tier: int) -> Network:
    if not isinstance(trained := open_model(run), TrainedTiers):
        raise DrodError(
            f"{run} has frozen encoders, which are ONNX files and not PyTorch modules. "
            "Use drod.predict, or drod.export for one ONNX file with the encoders and the head."
        )
    return Network(trained.trained.tier_model(tier_index(trained, tier)), trained)
