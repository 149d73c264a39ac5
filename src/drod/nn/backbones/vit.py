"""ViT-Tiny: the Vision Transformer (Dosovitskiy et al., 2021) at the size of DeiT-Ti, at any shape.

Each layer is two residual blocks on one stream. An even block is attention, and its hidden
width counts whole heads. An odd block is an MLP.
"""

from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from drod.nn.backbones.base import CLASSES, Backbone, Exit, Layout, Parameter, Wiring
from drod.nn.layers import NORM_EPS, TrainMode
from drod.nn.shape import Cost, Shape
from drod.nn.tensors import Tensors

if TYPE_CHECKING:
    from torch import Tensor

    from drod.nn.engine.kernels import AnyKernels

_LAYERS, _HEADS, _MLP_RATIO = 12, 3, 4
_PATCH_SIDES = {"small": 4, "imagenet": 16}
_STREAM = "stream0"


class ViTTiny(Backbone):
    """`width` is the channels of one head. Patches are 4×4 with the `small` stem, and otherwise 16×16."""

    mixed_precision = True

    @cached_property
    def stages(self) -> tuple[int, ...]:
        return (0,) * 2 * _LAYERS

    @cached_property
    def full(self) -> Shape:
        stream = _HEADS * self.width
        return Shape((stream,), (_HEADS, _MLP_RATIO * stream) * _LAYERS, exits=(len(self.stages),))

    def layout(self, shape: Shape) -> Layout:
        widths = {CLASSES: self.classes, _STREAM: shape.stream[0]}
        widths |= {f"hidden{block}": width for block, width in enumerate(shape.hidden) if width}
        return Layout(_wire(self, tuple(width > 0 for width in shape.hidden), shape.exits), widths)


class ViTWiring(Wiring):
    """Pre-norm blocks, learned positions and a class token. Every exit is a LayerNorm and a linear layer."""

    def __init__(self, network: ViTTiny, kept: tuple[bool, ...], exits: tuple[int, ...]) -> None:
        self._head, self._patch = network.width, _PATCH_SIDES[network.stem]
        self._grid = -(-network.image_size // self._patch)
        self._tokens = self._grid**2 + 1
        self._hidden = {block: f"hidden{block}" for block in range(exits[-1]) if kept[block]}
        self.exits = tuple(Exit(f"exit{depth}", depth, _STREAM) for depth in exits)
        self.parameters = {
            "class_token": Parameter((1, 1, _STREAM), "embedding"),
            "positions": Parameter((1, self._tokens, _STREAM), "embedding"),
            **_linear("stem", (_STREAM,), (3 * self._patch**2,)),
        }
        for block, hidden in self._hidden.items():
            self.parameters |= _norm(f"block{block}.norm")
            if _is_attention(block):
                self.parameters |= _linear(f"block{block}.qkv", (hidden, 3 * self._head), (_STREAM,))
                self.parameters |= _linear(f"block{block}.project", (_STREAM,), (hidden, self._head))
            else:
                self.parameters |= _linear(f"block{block}.expand", (hidden,), (_STREAM,))
                self.parameters |= _linear(f"block{block}.project", (_STREAM,), (hidden,))
        for head in self.exits:
            self.parameters |= _norm(f"{head.name}.norm") | _linear(head.name, (CLASSES,), (_STREAM,))

    def cost(self, widths: Mapping[str, int]) -> Cost:
        stream, classes, tokens, exits = widths[_STREAM], widths[CLASSES], self._tokens, len(self.exits)
        heads, mlp = self._totals(widths)
        in_stem, in_heads = stream * 3 * self._patch**2, heads * self._head
        in_blocks, in_exits = stream * (4 * in_heads + 2 * mlp), exits * classes * stream
        attention = 2 * tokens**2 * in_heads  # the scores, and the sum of the values
        # For each channel of the stream: the stem's bias, the embeddings, the LayerNorms, a block's bias.
        vectors = 2 + tokens + 3 * len(self._hidden) + 2 * exits
        return Cost(
            macs=(tokens - 1) * in_stem + tokens * in_blocks + attention + in_exits,
            params=in_stem + in_blocks + in_exits + vectors * stream + 3 * in_heads + mlp + exits * classes,
        )

    def activations(self, widths: Mapping[str, int]) -> int:
        heads, mlp = self._totals(widths)
        per_token = (1 + len(self._hidden)) * widths[_STREAM] + heads * (2 * self._head + self._tokens) + mlp
        return self._tokens * per_token

    def _totals(self, widths: Mapping[str, int]) -> tuple[int, int]:
        """The heads, and the MLPs' hidden channels, of all blocks together."""
        totals = [0, 0]
        for block, hidden in self._hidden.items():
            totals[block % 2] += widths[hidden]
        return totals[0], totals[1]

    def features(
        self,
        weights: Tensors,
        images: "Tensor",
        kernels: "AnyKernels",
        train: TrainMode | None,
        all_exits: bool,
    ) -> list["Tensor"]:
        import torch
        import torch.nn.functional as F

        def linear(name: str, x: "Tensor") -> "Tensor":
            """Only the products run in the kernels' precision. The stream keeps that of the weights."""
            bias = weights[f"{name}.bias"].flatten().to(kernels.dtype)
            weight = weights[f"{name}.weight"].reshape(len(bias), -1).to(kernels.dtype)
            return F.linear(x.to(kernels.dtype), weight, bias)

        def norm(name: str, x: "Tensor") -> "Tensor":
            scale, shift = weights[f"{name}.norm.scale"], weights[f"{name}.norm.shift"]
            return F.layer_norm(x, scale.shape, scale, shift, NORM_EPS)

        patches, token = linear("stem", self._patches(images)), weights["class_token"]
        stream = torch.cat([token.expand(images.shape[0], 1, -1), patches], dim=1) + weights["positions"]
        wanted = {head.depth: head for head in (self.exits if all_exits else self.exits[-1:])}
        found = []
        for block in range(self.exits[-1].depth):
            if block in self._hidden:
                name = f"block{block}"
                if _is_attention(block):
                    hidden = self._attend(linear(f"{name}.qkv", norm(name, stream)))
                else:
                    hidden = F.gelu(linear(f"{name}.expand", norm(name, stream)))
                stream = stream + linear(f"{name}.project", hidden)
            if head := wanted.get(block + 1):
                found.append(norm(head.name, stream[:, 0]))
        return found

    def _patches(self, images: "Tensor") -> "Tensor":
        """[N, 3, H, W] to [N, patches, 3·side²]. Zeros complete the patches at the right and the bottom."""
        import torch.nn.functional as F

        if missing := -images.shape[-1] % self._patch:
            images = F.pad(images, (0, missing, 0, missing))
        cut = images.reshape(-1, 3, self._grid, self._patch, self._grid, self._patch)
        return cut.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)

    def _attend(self, qkv: "Tensor") -> "Tensor":
        """[N, tokens, heads·3·width] to [N, tokens, heads·width]."""
        queries, keys, values = qkv.unflatten(2, (-1, 3, self._head)).permute(3, 0, 2, 1, 4).unbind()
        # On a CPU, with so few tokens, this is quicker than `scaled_dot_product_attention`.
        attention = (queries @ keys.mT).mul_(self._head**-0.5).softmax(dim=-1)
        mixed: Tensor = attention @ values
        return mixed.transpose(1, 2).flatten(2)


_wire = lru_cache(maxsize=256)(ViTWiring)  # solving a budget counts thousands of shapes that differ in width


def _is_attention(block: int) -> bool:
    return block % 2 == 0


def _linear(name: str, outputs: tuple[str | int, ...], inputs: tuple[str | int, ...]) -> dict[str, Parameter]:
    return {
        f"{name}.weight": Parameter(outputs + inputs, "weight", output_axes=len(outputs)),
        f"{name}.bias": Parameter(outputs, "bias"),
    }


def _norm(name: str) -> dict[str, Parameter]:
    return {f"{name}.scale": Parameter((_STREAM,), "scale"), f"{name}.shift": Parameter((_STREAM,), "shift")}
