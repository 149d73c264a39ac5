"""What an update must pass before it is merged."""

import math
from collections.abc import Mapping

from torch import Tensor

from drod._utils.errors import DrodError
from drod.federated.messages import Reply, Request
from drod.methods.clock import Clock
from drod.methods.continual import Continual
from drod.nn.backbones import Layout
from drod.nn.engine import NORM_EPS
from drod.nn.tensors import Tensors, all_finite, under

# A loss this far above any that a classifier starts from never comes back, though it may stay finite.
_DIVERGED_LOSS = 1e6
_LARGEST_WEIGHT = 1e6
# Weighted by the most images that a reply may claim, and summed over the largest fleet, this fits float32.
_LARGEST_VALUE = 1e24


def check_reply(request: Request, reply: Reply, client_name: str) -> None:
    """A simulated client runs our own code, so a fault in its reply is a fault of the whole run."""
    where = f"client {client_name} in {request.clock}"
    if request.kind == "train" and (fault := _misfit(reply.tensors, _trained(request))):
        raise DrodError(f"The update of {where} {fault}.")
    if _has_diverged(reply):
        raise DrodError(
            f"Training diverged on {where}, with a mean loss of {reply.loss:.3g}; its update was not merged. "
            "Lower train.lr, and run into a new folder."
        )


def reply_fault(request: Request, reply: Reply, layout: Layout, continual: Continual) -> str | None:
    """Why a real client's reply cannot be used, if it cannot. `layout` is that of the request's tier."""
    if _has_diverged(reply):
        return "is not finite, or has diverged"
    if not reply.examples:
        return None
    return _unfit_for(request, reply.tensors, layout, continual) or _overflow(reply.tensors)


def _unfit_for(request: Request, tensors: Tensors, layout: Layout, continual: Continual) -> str | None:
    weights = under("weights", request.tensors)
    match request.kind:
        case "train":
            if absent := weights.keys() - under("weights", tensors).keys():
                return f"lacks the tensor weights/{min(absent)}"
            return _misfit(tensors, _trained(request)) or _out_of_range(tensors)
        case "recalibrate":
            return _misfit(tensors, layout.initial_statistics()) or _negative_variance(tensors)
        case "answer":
            if not continual.accepts(tensors, under("question", request.tensors), weights, request.classes):
                return "is no answer to the question that was put"
            return _misfit({name: tensors[name] for name in tensors.keys() & weights.keys()}, weights)
        case _:
            return None


def _trained(request: Request) -> Tensors:
    """A model of each tensor that a client may return from training."""
    returned = ("weights/", "statistics/")
    sent = {name: tensor for name, tensor in request.tensors.items() if name.startswith(returned)}
    return sent | {"owned": request.classes.current}


def _misfit(tensors: Tensors, models: Mapping[str, Tensor]) -> str | None:
    for name, tensor in tensors.items():
        if name not in models or (tensor.shape, tensor.dtype) != (models[name].shape, models[name].dtype):
            return f"has a tensor that was not asked for in that shape: {name[:80]}"
    return None


def _overflow(tensors: Tensors) -> str | None:
    """An infinite mean would be saved, sent to every client, and get all their later replies rejected."""
    floats = (tensor for tensor in tensors.values() if tensor.is_floating_point() and tensor.numel())
    is_huge = any(tensor.abs().max() > _LARGEST_VALUE for tensor in floats)
    return "has values too large to merge" if is_huge else None


def _out_of_range(trained: Tensors) -> str | None:
    if any(weight.abs().max() > _LARGEST_WEIGHT for weight in under("weights", trained).values()):
        return "has diverged, with weights that would swamp everyone else's"
    return _negative_variance(under("statistics", trained))


def _negative_variance(statistics: Tensors) -> str | None:
    """Finite though it is, one of these would turn a whole tier's outputs to NaN."""
    is_negative = any((variance <= -NORM_EPS).any() for _, variance in statistics.values())
    return "has a negative variance" if is_negative else None


def _has_diverged(reply: Reply) -> bool:
    return not math.isfinite(reply.loss) or abs(reply.loss) > _DIVERGED_LOSS or not all_finite(reply.tensors)


def checked_weights(new: Tensors, old: Tensors, rule: str, clock: Clock) -> Tensors:
    """A server rule's result, in the order and layout that a checkpoint would bring it back in."""
    for name, weight in old.items():
        if name not in new or (new[name].shape, new[name].dtype) != (weight.shape, weight.dtype):
            raise DrodError(
                f"The server rule {rule} returned no float32 {name} of shape {tuple(weight.shape)}."
            )
    if not all_finite(new):
        raise DrodError(f"The server rule {rule} diverged in {clock}: its weights are not finite.")
    return {name: new[name].contiguous() for name in old}
