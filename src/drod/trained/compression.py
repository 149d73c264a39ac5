"""`fleet.compression`: weights go to a client in 8 bits, and its changes to them come back in 4.

Each output channel has a scale of its own, which travels as `scales/NAME`. Biases, BatchNorm and answers are
small, and stay exact. The server adds the changes to its exact weights, so rounding does not build up.
Neither side keeps anything between rounds.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from drod.nn.tensors import Tensors
from drod.trained.messages import Reply, Request

_SCALES = "scales/"
_MODEL_PARTS = ("weights/", "teacher/weights/", "companions/")
# A code is from 0 to twice this, which itself stands for 0. So a weight that is zero, or unchanged, stays so.
_WEIGHT_LEVELS = 127
_CHANGE_LEVELS = 7


def compress_weights(tensors: Tensors) -> Tensors:
    """A request's tensors, with each weight matrix or filter as uint8 of the same shape."""
    compressed = dict(tensors)
    for name, weight in tensors.items():
        if name.startswith(_MODEL_PARTS) and weight.dim() > 1:
            codes, compressed[_SCALES + name] = _quantise(weight.flatten(1), _WEIGHT_LEVELS, offsets=0.5)
            compressed[name] = codes.reshape(weight.shape)
    return compressed


def decompress_request(request: Request) -> Request:
    """The request as its client works with it. One that is not compressed stays as it is."""
    tensors = dict(request.tensors)
    for name in _compressed_names(request.tensors):
        codes = tensors[name]
        scales = tensors.pop(_SCALES + name)
        tensors[name] = _dequantise(codes.flatten(1), scales, _WEIGHT_LEVELS).reshape(codes.shape)
    return replace(request, tensors=tensors)


def compress_reply(reply: Reply, received: Request, rng: np.random.Generator) -> Reply:
    """Replace trained weights by their changes since `received`: uint8 [channels, half as many].

    Rounding is random, and right on average, so that the small changes of many clients still add up.
    """
    tensors = dict(reply.tensors)
    for name in _trained_names(received, reply):
        change = (tensors[name] - received.tensors[name]).flatten(1)
        offsets = torch.from_numpy(rng.random(tuple(change.shape), np.float32)).to(change.device)
        codes, tensors[_SCALES + name] = _quantise(change, _CHANGE_LEVELS, offsets)
        codes = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))
        tensors[name] = codes[:, ::2] << 4 | codes[:, 1::2]
    return replace(reply, tensors=tensors)


def decompress_reply(reply: Reply, exact: Request) -> Reply:
    """The reply with its changes added to the weights of `exact`, the request before it was compressed."""
    tensors = dict(reply.tensors)
    for name in _trained_names(exact, reply):
        weight = exact.tensors[name]
        packed = tensors[name]
        codes = torch.stack([packed >> 4, packed & 15], dim=2).flatten(1)[:, : weight[0].numel()]
        change = _dequantise(codes, tensors.pop(_SCALES + name), _CHANGE_LEVELS)
        tensors[name] = weight + change.reshape(weight.shape)
    return replace(reply, tensors=tensors)


def is_well_formed(reply: Reply, request: Request) -> bool:
    """Whether `decompress_reply` can take this reply of a real client."""
    found = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in reply.tensors.items()}
    return all(
        found[name] == (_packed_size(size := request.tensors[name].shape), torch.uint8)
        and found.get(_SCALES + name) == ((size[0],), torch.float32)
        for name in _trained_names(request, reply)
    )


def saved_bytes(sizes: Iterable[Sequence[int]]) -> int:
    """What compression takes off a round, down and up together, for weights of these sizes."""
    return sum(
        (4 + 4 - 1) * math.prod(size) - math.prod(_packed_size(size)) - (4 + 4) * size[0]
        for size in sizes
        if len(size) > 1
    )


def _quantise(rows: Tensor, levels: int, offsets: Tensor | float) -> tuple[Tensor, Tensor]:
    """Codes, uint8 [rows, values], and scales [rows]. `offsets`, from 0 to 1, are added before flooring."""
    scales = rows.abs().amax(dim=1) / levels
    steps = rows / scales.clamp(min=torch.finfo(rows.dtype).tiny)[:, None]
    return steps.add_(offsets).floor_().clamp_(-levels, levels).add_(levels).to(torch.uint8), scales


def _dequantise(codes: Tensor, scales: Tensor, levels: int) -> Tensor:
    return codes.float().sub_(levels).mul_(scales[:, None])


def _packed_size(size: Sequence[int]) -> tuple[int, int]:
    return size[0], math.ceil(math.prod(size[1:]) / 2)


def _compressed_names(tensors: Tensors) -> list[str]:
    return [name.removeprefix(_SCALES) for name in tensors if name.startswith(_SCALES)]


def _trained_names(request: Request, reply: Reply) -> list[str]:
    """The weight matrices and filters that a reply returns from training."""
    sent = request.tensors.items() if request.kind == "train" else ()
    return [
        name
        for name, weight in sent
        if name.startswith("weights/") and weight.dim() > 1 and name in reply.tensors
    ]
