"""A ResNet-18 in plain `torch.nn`, written apart from drod's layouts, for drod to be compared with."""

import torch
from torch import nn


def clear_of_the_kinks(weights):
    """Shift channels far above and far below zero by turns, in place.

    Rounding then tips no ReLU, and one tip would change a gradient by about a percent.
    """
    for name, shift in weights.items():
        if name.endswith(".shift"):
            shift[0::2], shift[1::2] = 5, -5
    return weights


class Unit(nn.Sequential):
    def __init__(self, inputs, outputs, kernel, stride):
        super().__init__(
            nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)
        )


class Block(nn.Module):
    def __init__(self, inputs, hidden, outputs, stride):
        super().__init__()
        self.conv1 = Unit(inputs, hidden, 3, stride) if hidden else None
        self.conv2 = Unit(hidden, outputs, 3, 1) if hidden else None
        self.projection = Unit(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.relu(self.projection(x) + (self.conv2(self.conv1(x).relu()) if self.conv1 else 0))


class PlainResNet(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.depth, width = shape.exits[-1], shape.stream[0]
        self.stem = Unit(3, width, 3, 1)
        for block in range(self.depth):
            stream = shape.stream[block // 2]
            self.add_module(
                f"block{block}", Block(width, shape.hidden[block], stream, 2 if block in (2, 4, 6) else 1)
            )
            width = stream
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        x = self.stem(x).relu()
        for block in range(self.depth):
            x = getattr(self, f"block{block}")(x)
        return self.head(x.mean(dim=(2, 3)))

    def units(self):
        return {name: module for name, module in self.named_modules() if isinstance(module, Unit)}

    def weights(self):
        """The parameters, under drod's names."""
        weights = {f"exit{self.depth}.weight": self.head.weight, f"exit{self.depth}.bias": self.head.bias}
        for name, (conv, norm) in self.units().items():
            weights |= {
                f"{name}.weight": conv.weight,
                f"{name}.scale": norm.weight,
                f"{name}.shift": norm.bias,
            }
        return weights

    def statistics(self):
        return {
            name: torch.stack([norm.running_mean, norm.running_var])
            for name, (_, norm) in self.units().items()
        }

    @torch.no_grad()
    def load_prefix(self, weights, statistics=None):
        for name, parameter in self.weights().items():
            parameter.copy_(weights[name][tuple(slice(size) for size in parameter.shape)])
        for name, (_, norm) in self.units().items() if statistics else ():
            norm.running_mean, norm.running_var = statistics[name].clone()
        return self
