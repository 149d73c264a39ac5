"""The post-activation ResNets of He et al. (2016), at any shape."""

from functools import cached_property, lru_cache

from drod.nn.backbones.base import CLASSES, Backbone, Layout
from drod.nn.backbones.convolutional import IMAGE, Block, ConvWiring, PooledExit, exit_units, strided
from drod.nn.layers import Unit
from drod.nn.shape import Shape

# Blocks per stage, and how many times wider a block's stream is than its branch.
_ARCHITECTURES = {"resnet18": ((2, 2, 2, 2), 1), "resnet34": ((3, 4, 6, 3), 1), "resnet50": ((3, 4, 6, 3), 4)}


class ResNet(Backbone):
    """The `small` stem is 3×3 at full resolution; `imagenet` is 7×7 with a stride and a max-pool."""

    uses_kernels = mixed_precision = True

    @cached_property
    def stages(self) -> tuple[int, ...]:
        return tuple(
            stage for stage, blocks in enumerate(_ARCHITECTURES[self.name][0]) for _ in range(blocks)
        )

    @cached_property
    def expansion(self) -> int:
        return _ARCHITECTURES[self.name][1]

    @cached_property
    def full(self) -> Shape:
        return Shape(
            stream=tuple(self.expansion * self.width << stage for stage in sorted(set(self.stages))),
            hidden=tuple(self.width << stage for stage in self.stages),
            exits=(len(self.stages),),
        )

    def layout(self, shape: Shape) -> Layout:
        widths = {IMAGE: 3, CLASSES: self.classes}
        widths |= {f"stream{stage}": width for stage, width in enumerate(shape.stream) if width}
        widths |= {f"hidden{block}": width for block, width in enumerate(shape.hidden) if width}
        if self.expansion > 1:
            widths["stem"] = max(1, round(shape.stream[0] / self.expansion))
            widths |= {f"inner{block}": width for block, width in enumerate(shape.hidden) if width}
        wiring = _wire(self, tuple(width > 0 for width in shape.hidden), shape.exits, shape.exit_convs)
        for head in wiring.exits:
            widths |= {unit.outputs: shape.stream[self.stages[head.depth - 1]] for unit in head.units}
        return Layout(wiring, widths)


@lru_cache(maxsize=256)  # solving a budget counts thousands of shapes that differ only in width
def _wire(network: ResNet, kept: tuple[bool, ...], exits: tuple[int, ...], exit_convs: int) -> ConvWiring:
    downsamples = network.stem == "imagenet"
    group = "stem" if network.expansion > 1 else "stream0"
    kernel, stride = (7, 2) if downsamples else (3, 1)
    stem = Unit("stem", IMAGE, group, kernel, stride, strided(network.image_size, stride))
    side = strided(stem.side, stride)

    blocks, heads = [], []
    for block, stage in enumerate(network.stages[: exits[-1]]):
        stream = f"stream{stage}"
        stride = 2 if stage and group != stream else 1
        branch = _branch(network, block, group, stream, stride, side) if kept[block] else ()
        side = strided(side, stride)
        projection = Unit(f"block{block}.projection", group, stream, 1, stride, side, relu=not branch)
        blocks.append(Block(branch, projection if group != stream else None))
        group = stream
        if (depth := block + 1) in exits:
            units = exit_units(depth, stream, side, exit_convs if depth < len(network.stages) else 0)
            heads.append(PooledExit(f"exit{depth}", depth, units[-1].outputs if units else stream, units))
    return ConvWiring([stem], blocks, heads, max_pool=downsamples)


def _branch(
    network: ResNet, block: int, inputs: str, outputs: str, stride: int, side: int
) -> tuple[Unit, ...]:
    name, hidden, inner, out = f"block{block}", f"hidden{block}", f"inner{block}", strided(side, stride)
    if network.expansion == 1:
        return (
            Unit(f"{name}.conv1", inputs, hidden, 3, stride, out),
            Unit(f"{name}.conv2", hidden, outputs, 3, 1, out),
        )
    return (
        Unit(f"{name}.conv1", inputs, hidden, 1, 1, side),
        Unit(f"{name}.conv2", hidden, inner, 3, stride, out),
        Unit(f"{name}.conv3", inner, outputs, 1, 1, out),
    )
