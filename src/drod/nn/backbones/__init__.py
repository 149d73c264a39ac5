"""The networks that can be cut into tiers. A new one is a module here and a line in `BACKBONES`.

Shapes and costs need no PyTorch.
"""

from drod._utils.errors import DrodError, suggestion
from drod.nn.backbones.base import CLASSES, Backbone, Layout
from drod.nn.backbones.resnet import ResNet

BACKBONES: dict[str, type[Backbone]] = {"resnet18": ResNet, "resnet34": ResNet, "resnet50": ResNet}


def find_backbone(name: str) -> type[Backbone]:
    if name not in BACKBONES:
        raise DrodError(f"model.backbone cannot be {name!r}. {suggestion(name, BACKBONES)}")
    return BACKBONES[name]
