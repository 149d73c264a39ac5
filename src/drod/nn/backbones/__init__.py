"""The networks that can be cut into tiers. Their shapes and costs need no PyTorch.

A new one is a module here, a line in `BACKBONES`, and its name in `settings/model.py`.
"""

from drod._utils.errors import DrodError, suggestion
from drod.nn.backbones.base import CLASSES, Backbone, Layout
from drod.nn.backbones.resnet import ResNet

BACKBONES: dict[str, type[Backbone]] = {"resnet18": ResNet, "resnet34": ResNet, "resnet50": ResNet}


def find_backbone(name: str) -> type[Backbone]:
    if name not in BACKBONES:
        raise DrodError(f"model.backbone cannot be {name!r}. {suggestion(name, BACKBONES)}")
    return BACKBONES[name]
