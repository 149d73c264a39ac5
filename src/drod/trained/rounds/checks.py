"""Checks on clients' replies before they are merged, and on a server rule's result."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from drod._utils.errors import DrodError
from drod.methods.clock import Clock
from drod.methods.continual import Continual
from drod.nn.backbones import Layout
from drod.nn.layers import NORM_EPS
from drod.nn.pretrained.survey import empty_survey
from drod.nn.tensors import Tensors, all_finite, under
from drod.trained.compression import decompress_reply, decompress_request, is_well_formed
from drod.trained.messages import Reply, Request

# A loss this far above any that a classifier starts from never comes back, though it may stay finite.
_DIVERGED_LOSS = 1e6
_LARGEST_WEIGHT = 1e6
# Weighted by the most images that a reply may claim, and summed over the largest fleet, this fits float32.
_LARGEST_VALUE = 1e24


def check_reply(request: Request, reply: Reply, client_name: str) -> None:
    """Stop the run if a reply has the wrong shapes or has diverged. Real ones pass `reply_fault` first."""
    where = f"client {client_name} in {request.clock}"
    if request.kind == "train" and (fault := _wrong_shape(reply.tensors, _expected_from_training(request))):
        raise DrodError(f"The update of {where} {fault}.")
    if _has_diverged(reply):
        raise DrodError(
            f"Training diverged on {where}, with a mean loss of {reply.loss:.3g}; its update was not merged. "
            "Lower train.lr, and run into a new folder."
        )


def compressed_reply_fault(
    request: Request, reply: Reply, layout: Layout, continual: Continual
) -> str | None:
    """As `reply_fault`, under `fleet.compression`. Both messages are as they crossed the wire."""
    request = decompress_request(request)
    if not is_well_formed(reply, request):
        return "has weights that are not compressed as agreed"
    return reply_fault(request, decompress_reply(reply, request), layout, continual)


def reply_fault(request: Request, reply: Reply, layout: Layout, continual: Continual) -> str | None:
    """Why a real client's reply cannot be used, if it cannot. `layout` is that of the request's tier."""
    if _has_diverged(reply):
        return "is not finite, or has diverged"
    if not reply.examples:
        return None
    return _wrong_contents(request, reply.tensors, layout, continual) or _too_large(request, reply.tensors)


def _wrong_contents(request: Request, tensors: Tensors, layout: Layout, continual: Continual) -> str | None:
    weights = under("weights", request.tensors)
    match request.kind:
        case "train":
            required = {name for name in request.tensors if name.startswith(("weights/", "shared/"))}
            if absent := required - tensors.keys():
                return f"lacks the tensor {min(absent)}"
            statistics = under("statistics", tensors)
            return _wrong_shape(tensors, _expected_from_training(request)) or _negative_variance(statistics)
        case "survey":
            return _wrong_shape(tensors, empty_survey(layout))
        case "recalibrate":
            return _wrong_shape(tensors, layout.initial_statistics()) or _negative_variance(tensors)
        case "answer":
            if not continual.accepts(tensors, under("question", request.tensors), weights, request.classes):
                return "is no answer to the question that was put"
            return _wrong_shape({name: tensors[name] for name in tensors.keys() & weights.keys()}, weights)
        case _:
            return None


def _expected_from_training(request: Request) -> Tensors:
    """A tensor of the right shape and type for each that a client may return from training."""
    return request.returned_from_training() | {"owned": request.classes.current}


def _wrong_shape(tensors: Tensors, expected: Mapping[str, Tensor]) -> str | None:
    for name, tensor in tensors.items():
        if name not in expected or not _same_shape_and_type(tensor, expected[name]):
            return f"has a tensor that was not asked for in that shape: {name[:80]}"
    return None


def _same_shape_and_type(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype)


def _too_large(request: Request, tensors: Tensors) -> str | None:
    """An infinite mean would be saved, sent to every client, and get all their later replies rejected."""
    for name, tensor in tensors.items():
        largest = tensor.abs().max() if tensor.is_floating_point() and tensor.numel() else 0
        is_like_weight = name.startswith("weights/") or f"weights/{name.split('/')[-1]}" in request.tensors
        if request.kind == "train" and is_like_weight and largest > _LARGEST_WEIGHT:
            return "has diverged, with weights that would swamp everyone else's"
        if largest > _LARGEST_VALUE:
            return "has values too large to merge"
    return None


def _negative_variance(statistics: Tensors) -> str | None:
    """Finite though it is, one of these would turn a whole tier's outputs to NaN."""
    is_negative = any((variance <= -NORM_EPS).any() for _, variance in statistics.values())
    return "has a negative variance" if is_negative else None


def _has_diverged(reply: Reply) -> bool:
    return not math.isfinite(reply.loss) or abs(reply.loss) > _DIVERGED_LOSS or not all_finite(reply.tensors)


def check_companions(companions: Mapping[str, Any], weights: Tensors) -> None:
    """Raise unless each set can be sliced with the model. It may leave weights out."""
    for name, tensors in companions.items():
        given = [key for key in weights if key in tensors] if isinstance(tensors, Mapping) else []
        if "/" in name or not given or not all(isinstance(tensors[key], Tensor) for key in given):
            raise DrodError(
                f"companions[{name!r}] must be a dict of tensors, named and shaped like those of "
                "task.model.weights, and its own name must have no slash. For other tensors, see ClientRule."
            )


def checked_weights(new: Tensors, old: Tensors, rule: str, clock: Clock) -> Tensors:
    """A server rule's result, in the order and layout that a checkpoint would bring it back in."""
    for name, weight in old.items():
        if name not in new or not _same_shape_and_type(new[name], weight):
            raise DrodError(
                f"The server rule {rule} returned no float32 {name} of shape {tuple(weight.shape)}."
            )
    if not all_finite(new):
        raise DrodError(f"The server rule {rule} diverged in {clock}: its weights are not finite.")
    return {name: new[name].contiguous() for name in old}
