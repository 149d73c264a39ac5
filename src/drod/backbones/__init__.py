"""Networks as data: which layers a shape has, how their channels are tied, and how to run them."""

from drod.backbones.forward import NORM_EPS, forward
from drod.backbones.layout import CLASSES, Layout, Unit
from drod.backbones.resnet import ResNet

__all__ = ["CLASSES", "NORM_EPS", "Layout", "ResNet", "Unit", "forward"]
