"""Networks as data: which layers a shape has, and how their channels are tied."""

from drod.nn.backbones.layout import CLASSES, Layout, Unit
from drod.nn.backbones.resnet import ResNet

__all__ = ["CLASSES", "Layout", "ResNet", "Unit"]
