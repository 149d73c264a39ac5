"""Where pretrained weights are, and which network they belong to. Nothing here imports PyTorch."""

import os
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod._utils.files import as_path
from drod._utils.hub import hub_file
from drod.settings.model import DEFAULT_WEIGHTS, ModelSettings

_HUB_FILE, _HUB_CONFIG = "model.safetensors", "config.json"
# timm's architectures, and our name for each.
_BACKBONES = {
    "mobilenetv2_100": "mobilenetv2",
    "resnet18": "resnet18",
    "resnet34": "resnet34",
    "resnet50": "resnet50",
}
_PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


def network_settings(name: str) -> dict[str, Any]:
    """The `model.*` settings that the weights need, as far as is known without downloading them."""
    if path := _local_file(name):
        return _network_in(path, name)
    if not name.startswith("timm/"):
        return {}
    architecture = name.removeprefix("timm/").partition(".")[0]
    if architecture not in _BACKBONES:
        raise DrodError(
            f"model.pretrained names a {architecture}, and drod has {listing(_BACKBONES)}. "
            f"Choose weights of one of those, such as {DEFAULT_WEIGHTS}."
        )
    return {"model.backbone": _BACKBONES[architecture], "model.width": 64, "model.stem": "imagenet"}


def check_network(model: ModelSettings) -> None:
    if model.pretrained:
        _require(network_settings(model.pretrained), model)


def fetch(model: ModelSettings, display: Display) -> Path:
    """The file of `model.pretrained`, downloaded if need be, and checked against the other settings."""
    check_network(model)
    hint = (
        f"Check the name and the connection. Or pass --set model.pretrained=FILE with a local copy of its "
        f"{_HUB_FILE}, or --set model.pretrained= to train from nothing."
    )
    path = _local_file(model.pretrained) or hub_file(model.pretrained, _HUB_FILE, "model", display, hint)
    _require(_network_in(path, model.pretrained), model)
    return path


def fetch_config(name: str, display: Display) -> Path | None:
    """timm's description of the weights: in their folder or repository, if that has one."""
    if path := _local_file(name):
        return config if (config := path.with_name(_HUB_CONFIG)).is_file() else None
    try:
        return hub_file(name, _HUB_CONFIG, "model", display, "")
    except DrodError:  # weights that are cached must still serve offline
        display.warn(f"Cannot get {_HUB_CONFIG} of {name}, so ImageNet's mean and deviation are assumed.")
        return None


def unknown_layout(name: str, fault: str) -> DrodError:
    return DrodError(
        f"model.pretrained: {name} is not a MobileNetV2 or a plain ResNet in timm's layout: {fault}. "
        f"Use weights such as {DEFAULT_WEIGHTS}."
    )


def _require(needed: dict[str, Any], model: ModelSettings) -> None:
    actual = {f"model.{name}": value for name, value in model}
    if wrong := [key for key, value in needed.items() if actual[key] != value]:
        raise DrodError(
            f"The weights {model.pretrained} do not fit {listing(f'{key}={actual[key]}' for key in wrong)}. "
            f"Set {listing(f'{key}={needed[key]}' for key in wrong)}."
        )


def _local_file(name: str) -> Path | None:
    """None for a name on the hub."""
    path = as_path(name)
    if name.endswith(_PICKLE_SUFFIXES):
        raise DrodError(
            f"model.pretrained: {name} is a pickle, and reading one can run code. "
            "Save its state dict with safetensors.torch.save_file, and name that file."
        )
    for candidate in (path, path / _HUB_FILE):
        if os.path.isfile(candidate):  # noqa: PTH113 (Path's own raises on a name that is too long)
            return candidate
    if name.endswith(".safetensors") or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise DrodError(
            f"model.pretrained: {name} is neither a file nor a hub name such as {DEFAULT_WEIGHTS}."
        )
    return None


def _network_in(path: Path, name: str) -> dict[str, Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            sizes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise DrodError(
            f"model.pretrained: {path} is not a readable safetensors file. Get it again."
        ) from error
    if len(stem := sizes.get("conv_stem.weight", ())) == 4:
        return {"model.backbone": "mobilenetv2", "model.width": 2 * stem[0], "model.stem": "imagenet"}
    if len(stem := sizes.get("conv1.weight", ())) != 4:
        raise unknown_layout(name, "it has no convolution named conv_stem or conv1")
    basic = "resnet34" if "layer1.2.conv1.weight" in sizes else "resnet18"
    return {
        "model.backbone": "resnet50" if "layer1.0.conv3.weight" in sizes else basic,
        "model.width": stem[0],
        "model.stem": "small" if stem[-1] == 3 else "imagenet",
    }
