"""Reads a state dict with timm's names into ours. A ResNet's names are also torchvision's."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from drod.nn.backbones import Backbone, find_backbone
from drod.nn.backbones.convolutional import conv_wiring
from drod.nn.backbones.resnet import ResNet
from drod.nn.model import TierModel
from drod.nn.pretrained.channel_order import expected_use, firing, sorted_by
from drod.nn.pretrained.input_scale import for_our_inputs, read_input_scale
from drod.nn.pretrained.source import unknown_layout
from drod.nn.pretrained.weight_scale import with_shorter_filters, with_usual_features
from drod.nn.tensors import Tensors, all_finite
from drod.settings.model import ModelSettings

Names = dict[str, tuple[str, str]]
"""For each of our units, timm's convolution and BatchNorm."""

_CLASSIFIERS = ("fc.", "classifier.")


def load_backbone(path: Path, config: Path | None, model: ModelSettings, image_size: int) -> TierModel:
    """The full network in `path` without its classifier, rescaled, and sorted if `model.reorder` is on."""
    network = find_backbone(model.backbone)(model.backbone, model.width, model.stem, image_size, classes=1)
    backbone = for_our_inputs(read_backbone(path, network, model.pretrained), read_input_scale(config))
    if is_resnet := isinstance(network, ResNet):  # ReLU6 would not let a MobileNet's features be rescaled
        backbone = with_usual_features(backbone)
    backbone = with_shorter_filters(backbone)
    if not model.reorder:
        return backbone
    return sorted_by(backbone, firing(backbone) if is_resnet else expected_use(backbone))


def timm_names(network: Backbone) -> Names:
    return _resnet_names(network) if isinstance(network, ResNet) else _mobilenet_names(network)


def _resnet_names(network: Backbone) -> Names:
    wiring = conv_wiring(network.layout(network.full))
    names = {wiring.stem.name: ("conv1", "bn1")}
    for index, (block, stage) in enumerate(zip(wiring.blocks, network.stages, strict=True)):
        home = f"layer{stage + 1}.{index - network.stages.index(stage)}"
        for number, unit in enumerate(block.branch, start=1):
            names[unit.name] = (f"{home}.conv{number}", f"{home}.bn{number}")
        if block.projection:
            names[block.projection.name] = (f"{home}.downsample.0", f"{home}.downsample.1")
    return names


def _mobilenet_names(network: Backbone) -> Names:
    wiring = conv_wiring(network.layout(network.full))
    stem, depthwise, project = wiring.stem_units
    names = {
        stem.name: ("conv_stem", "bn1"),
        depthwise.name: ("blocks.0.0.conv_dw", "blocks.0.0.bn1"),
        project.name: ("blocks.0.0.conv_pw", "blocks.0.0.bn2"),
    }
    for index, (block, stage) in enumerate(zip(wiring.blocks, network.stages, strict=True)):
        home = f"blocks.{stage}.{index - network.stages.index(stage)}"
        for number, (unit, kind) in enumerate(zip(block.branch, ("pw", "dw", "pwl"), strict=True), start=1):
            names[unit.name] = (f"{home}.conv_{kind}", f"{home}.bn{number}")
    return names | {wiring.exits[-1].units[-1].name: ("conv_head", "bn2")}


def read_backbone(path: Path, network: Backbone, name: str) -> TierModel:
    """The full network's units, in float32. Its classifier is for other classes, and is left out."""
    stored, layout = safetensors.torch.load_file(path), network.layout(network.full)

    def take(key: str, size: tuple[int, ...]) -> Tensor:
        if key not in stored or stored[key].shape != size:
            raise unknown_layout(name, f"it has no {key} of size {size}")
        return stored.pop(key).float()

    weights: Tensors = {}
    statistics: Tensors = {}
    for unit, (conv, norm) in timm_names(network).items():
        channels = layout.sizes[f"{unit}.scale"]
        weights[f"{unit}.weight"] = take(f"{conv}.weight", layout.sizes[f"{unit}.weight"])
        weights[f"{unit}.scale"] = take(f"{norm}.weight", channels)
        weights[f"{unit}.shift"] = take(f"{norm}.bias", channels)
        statistics[unit] = torch.stack([take(f"{norm}.running_{kind}", channels) for kind in ("mean", "var")])
    unused = (key for key in stored if not key.startswith(_CLASSIFIERS) and "num_batches_tracked" not in key)
    if extra := next(unused, None):
        raise unknown_layout(name, f"{network.name} has no place for its {extra}")
    if not all_finite(weights | statistics) or any((both[1] < 0).any() for both in statistics.values()):
        raise unknown_layout(name, "it holds negative variances or values that are not finite")
    return TierModel(layout, weights, statistics)
