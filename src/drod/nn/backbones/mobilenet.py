"""MobileNetV2 (Sandler et al., 2018), at any shape.

A block's stream is its narrow input and output, and its hidden width is the expansion between them.
"""

from functools import cached_property, lru_cache

from drod._utils.errors import DrodError
from drod.nn.backbones.base import CLASSES, Backbone, Layout
from drod.nn.backbones.convolutional import IMAGE, Block, ConvWiring, PooledExit, exit_units, strided
from drod.nn.layers import Unit
from drod.nn.shape import Shape

_USUAL_WIDTH = 64
# The paper's table 2. Stage 0 is a block without an expansion, which belongs to the stem here.
_STREAMS = (16, 24, 32, 64, 96, 160, 320)
_BLOCKS = (0, 2, 3, 4, 3, 3, 1)
_STRIDES = (1, 2, 2, 2, 1, 2, 1)
_EXPANSION = 6
# The first and the last convolution follow the stream beside them: 32 channels to 16, and 1,280 to 320.
_STEM_RATIO, _FEATURE_RATIO = 2, 4
_RELU6 = 6.0


class MobileNetV2(Backbone):
    """`width` / 64 is the width multiplier. The `small` stem leaves out the first two of five strides."""

    uses_kernels = mixed_precision = shrinks_images = True

    @cached_property
    def stages(self) -> tuple[int, ...]:
        return tuple(stage for stage, blocks in enumerate(_BLOCKS) for _ in range(blocks))

    @cached_property
    def without_shortcut(self) -> frozenset[int]:
        return frozenset(self.stages.index(stage) for stage in self.stages)

    @cached_property
    def full(self) -> Shape:
        stream = tuple(max(1, round(channels * self.width / _USUAL_WIDTH)) for channels in _STREAMS)
        hidden = tuple(_EXPANSION * stream[before] for before in (0, *self.stages[:-1]))
        return Shape(stream, hidden, exits=(len(self.stages),))

    def layout(self, shape: Shape) -> Layout:
        widths = {IMAGE: 3, CLASSES: self.classes, "stem": _STEM_RATIO * shape.stream[0]}
        widths |= {f"stream{stage}": width for stage, width in enumerate(shape.stream) if width}
        widths |= {f"hidden{block}": width for block, width in enumerate(shape.hidden) if width}
        if not shape.stream[0]:
            raise DrodError(f"{self.name} needs a stream in stage 0, which its stem puts out.")
        kept = tuple(width > 0 for width in shape.hidden)
        wiring = _wire(self, kept, shape.exits, shape.exit_convs, shape.side)
        for head in wiring.exits:
            stream = shape.stream[self.stages[head.depth - 1]]
            widths |= {unit.outputs: stream for unit in head.units} | {head.inputs: _FEATURE_RATIO * stream}
        return Layout(wiring, widths)


@lru_cache(maxsize=256)  # solving a budget counts thousands of shapes that differ only in width
def _wire(
    network: MobileNetV2, kept: tuple[bool, ...], exits: tuple[int, ...], exit_convs: int, image_side: int
) -> ConvWiring:
    stem_stride = 2 if network.stem == "imagenet" else 1
    strides, side = (1, stem_stride, *_STRIDES[2:]), strided(image_side or network.image_size, stem_stride)
    stem = (
        Unit("stem", IMAGE, "stem", 3, stem_stride, side, ceiling=_RELU6),
        *_filter_and_project("stem", "stem", "stream0", 1, side),
    )

    blocks, heads, group = [], [], "stream0"
    for block, stage in enumerate(network.stages[: exits[-1]]):
        name, hidden, stream = f"block{block}", f"hidden{block}", f"stream{stage}"
        shortcut = group == stream
        if not (shortcut or kept[block]):
            raise DrodError(
                f"{network.name} cannot drop the branch of block {block}: a stage's first has no shortcut."
            )
        stride = 1 if shortcut else strides[stage]
        expand = Unit(f"{name}.expand", group, hidden, 1, 1, side, ceiling=_RELU6)
        side = strided(side, stride)
        branch = (expand, *_filter_and_project(name, hidden, stream, stride, side)) if kept[block] else ()
        blocks.append(Block(branch, shortcut=shortcut))
        group = stream
        if (depth := block + 1) in exits:
            heads.append(_exit(depth, stream, side, exit_convs if depth < len(network.stages) else 0))
    return ConvWiring(stem, blocks, heads, image_side=image_side)


def _filter_and_project(name: str, hidden: str, outputs: str, stride: int, side: int) -> tuple[Unit, Unit]:
    return (
        Unit(f"{name}.depthwise", hidden, hidden, 3, stride, side, ceiling=_RELU6, depthwise=True),
        Unit(f"{name}.project", hidden, outputs, 1, 1, side, relu=False),
    )


def _exit(depth: int, stream: str, side: int, convs: int) -> PooledExit:
    """The stream is narrow and linear, so an early exit widens it as the network's end does."""
    units, features = exit_units(depth, stream, side, convs), f"exit{depth}.expand"
    expand = Unit(features, units[-1].outputs if units else stream, features, 1, 1, side, ceiling=_RELU6)
    return PooledExit(f"exit{depth}", depth, features, (*units, expand))
