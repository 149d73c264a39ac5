"""Registers a user's backbone, and tries it out before a run relies on what it says of itself."""

import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import get_args

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import drod
from drod._utils.errors import DrodError, listing
from drod.methods.plugins.definitions import is_shipped
from drod.methods.plugins.loading import note_registered
from drod.nn.backbones import BACKBONES, CLASSES, Backbone, Layout
from drod.nn.backbones.base import Role
from drod.nn.engine import TorchKernels
from drod.nn.ladder import Ladder
from drod.nn.layers import NORM_EPS, NORM_MOMENTUM, TrainMode
from drod.nn.shape import TOLERANCE, Shape

_LIBRARIES = tuple(str(Path(package.__file__ or "").parent) for package in (drod, torch))
_IMAGES = 2


class _Fault(Exception):
    """What a backbone gets wrong, as a sentence without its name."""


def add_backbone(name: str, backbone: type[Backbone]) -> None:
    if not name.replace("-", "_").isidentifier():
        raise DrodError(f"{name!r} cannot name a backbone. Use letters, digits, hyphens and underscores.")
    if name in BACKBONES and is_shipped(BACKBONES[name]):
        raise DrodError(f"{name} is already a value of model.backbone. Register another name.")
    missing = [
        one for one in ("stages", "full", "layout") if getattr(backbone, one) is getattr(Backbone, one)
    ]
    if missing:
        raise DrodError(f"The backbone {name} must define {listing(missing)}.")
    if len(fields(backbone)) > len(fields(Backbone)):
        raise DrodError(
            f"The backbone {name} has fields of its own, which a model's file cannot hold. "
            "Make them class attributes, and register a subclass for each variant."
        )
    note_registered(f"model.backbone={name}")
    BACKBONES[name] = backbone


def checked_ladder(network: Backbone, solve: Callable[[], tuple[Shape, ...]]) -> Ladder:
    """The ladder that `solve` gives, once the full network and each tier have run on a few images."""
    with _blamed(network, "at full size"):
        _check_full_shape(network)
        _check_tier(network, network.full)
    with _blamed(network, "while budgets were solved, which tries fractional widths"):
        ladder = Ladder(network, solve())
    for tier, shape in enumerate(ladder.shapes):
        with _blamed(network, f"at tier {tier}, {shape}"):
            if shape != network.full:
                _check_tier(network, shape)
            _check_nested(ladder.layouts[tier], ladder.layouts[max(tier - 1, 0)])
    return ladder


@contextmanager
def _blamed(network: Backbone, when: str) -> Iterator[None]:
    try:
        yield
    except DrodError:
        raise
    except _Fault as fault:
        raise DrodError(f"The backbone {network.name} is faulty {when}: {fault}") from fault
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
        if isinstance(error, NotImplementedError) and frames[-1] not in own:
            cause = f"its Wiring must define {frames[-1].name}"
        else:
            place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
            cause = f"{type(error).__name__}: {error}{place}"
        raise DrodError(f"The backbone {network.name} failed {when}: {cause}.") from error


def _check_full_shape(network: Backbone) -> None:
    full, stages = network.full, network.stages
    if not (isinstance(full, Shape) and all(type(one) is tuple for one in (full.stream, full.hidden))):
        raise _Fault("full must be a property that gives a Shape of tuples.")
    if list(stages) != sorted(stages) or not stages or stages[0] < 0:
        raise _Fault(f"stages must count up from 0, and is {stages}.")
    if (len(full.stream), len(full.hidden), full.exits) != (stages[-1] + 1, len(stages), (len(stages),)):
        raise _Fault(
            f"with stages = {stages}, full needs a stream for each stage, a hidden width for each block, "
            f"and exits=({len(stages)},). It is {full}."
        )
    if not all(type(width) is int and width > 0 for width in full.stream + full.hidden):
        raise _Fault(f"the widths of full must be whole numbers above 0. It is {full}.")


def _check_tier(network: Backbone, shape: Shape) -> None:
    if not isinstance(layout := network.layout(shape), Layout):
        raise _Fault("layout must return a Layout.")
    _check_parameters(layout, network.classes)
    _check_exits(layout, shape)
    cost, params = layout.cost(), sum(map(math.prod, layout.sizes.values()))
    layout.activations()
    macs = _run(layout, network.image_size)
    if abs(cost.macs - macs) > TOLERANCE * macs or cost.params != params:
        raise _Fault(
            f"cost gives {cost.macs:,} multiply-adds and {cost.params:,} parameters, where PyTorch counts "
            f"{macs:,} and {params:,}. Count every product of matrices and convolution, at every exit."
        )


def _check_parameters(layout: Layout, classes: int) -> None:
    wiring, widths = layout.wiring, layout.widths
    if widths.get(CLASSES) != classes:
        raise _Fault("the layout's widths must have CLASSES: self.classes.")
    for name, (axes, role, _) in wiring.parameters.items():
        if not all(part.isalnum() for part in name.replace("_", "0").split(".")):
            raise _Fault(f"{name!r} cannot name a parameter. Use letters, digits, underscores and dots.")
        if role not in get_args(Role):
            raise _Fault(f"{name} has the role {role!r}. Choose from: {listing(get_args(Role))}.")
        if type(axes) is not tuple or not axes:
            raise _Fault(f"the axes of {name} must be a tuple, and are {axes!r}.")
        for axis in axes:
            length = widths.get(axis) if isinstance(axis, str) else axis
            if type(length) is not int or length < 1:
                raise _Fault(
                    f"{name} has the axis {axis!r}, whose length is {length}. The layout's widths must give "
                    "each group a whole number above 0. A block of hidden width 0 has no parameters."
                )
        if CLASSES in axes[1:]:
            raise _Fault(f"CLASSES must be the first axis of {name}.")
        if role == "bias" and not (name.endswith(".bias") and f"{name[:-4]}weight" in wiring.parameters):
            raise _Fault(f"{name} is a bias, so it must be named NAME.bias and go with a NAME.weight.")


def _check_exits(layout: Layout, shape: Shape) -> None:
    wiring = layout.wiring
    if (depths := tuple(head.depth for head in wiring.exits)) != shape.exits:
        raise _Fault(
            f"its exits are at the depths {depths}, and the shape asks for {shape.exits}. Give an Exit for "
            "each, or choose a geometry and scheme that do not stop early."
        )
    for head in wiring.exits:
        for kind, axes in (("weight", (CLASSES, head.inputs)), ("bias", (CLASSES,))):
            if layout.axes.get(f"{head.name}.{kind}") != axes:
                raise _Fault(f"the exit {head.name} needs a parameter {head.name}.{kind} with axes {axes}.")


def _run(layout: Layout, side: int) -> int:
    """A training pass and an evaluation. Returns the multiply-adds of one image, as PyTorch counts them."""
    wiring, kernels = layout.wiring, TorchKernels()
    images = torch.randn(_IMAGES, 3, side, side, generator=torch.Generator().manual_seed(0))
    weights = {name: weight.requires_grad_() for name, weight in layout.initial_weights(0).items()}
    train = TrainMode(layout.initial_statistics(), NORM_MOMENTUM, NORM_EPS)
    sizes = [(_IMAGES, layout.widths[head.inputs]) for head in wiring.exits]

    def require(features: object, expected: list[tuple[int, int]]) -> None:
        found = [tuple(one.shape) for one in features] if isinstance(features, list) else "no list"
        if found != expected:
            raise _Fault(f"features must give a list of tensors of the sizes {expected}, and gave {found}.")

    # The counter does not see inside the fused attention of a CPU.
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        require(features := wiring.features(weights, images, kernels, train, True), sizes)
        total = torch.stack(wiring.classify(weights, features)).sum()
    gradients = torch.autograd.grad(total, list(weights.values()), allow_unused=True)
    if unused := [name for name, gradient in zip(weights, gradients, strict=True) if gradient is None]:
        raise _Fault(f"features does not use {listing(unused)}, or no gradient reaches there.")

    with torch.no_grad():
        folded = wiring.fold(weights, dict(train.statistics))
        require(together := wiring.features(folded, images, kernels, None, False), sizes[-1:])
        [alone] = wiring.features(folded, images[:1], kernels, None, False)
    if not (alone - together[0][:1]).norm() <= 1e-3 * alone.norm():
        raise _Fault(
            "in evaluation, an image's features are not finite, or depend on chance or on the other images. "
            "Use batch_norm for BatchNorm, and no dropout."
        )
    return int(counter.get_total_flops()) // (2 * _IMAGES)


def _check_nested(smaller: Layout, larger: Layout) -> None:
    for name, size in smaller.sizes.items():
        axes = smaller.wiring.parameters[name].axes
        if name not in larger.sizes or axes != larger.wiring.parameters[name].axes:
            raise _Fault(
                f"the next larger tier has no {name} with the axes {axes}. "
                "An axis whose length follows the shape must be a group's name, and not a number."
            )
        if any(ours > theirs for ours, theirs in zip(size, larger.sizes[name], strict=True)):
            raise _Fault(f"{name} is {size}, which does not fit in the larger tier's {larger.sizes[name]}.")
