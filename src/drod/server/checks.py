"""What an update must pass before it is merged."""

import math

from drod.clock import Clock
from drod.errors import DrodError
from drod.messages import Reply, Request
from drod.tensors import Tensors, all_finite

# A loss this far above any that a classifier starts from never comes back, though it may stay finite.
_DIVERGED_LOSS = 1e6


def check_reply(request: Request, reply: Reply, client_name: str) -> None:
    where = f"client {client_name} in {request.clock}"
    if request.kind == "train":
        for name, tensor in reply.tensors.items():
            sent = request.classes.current if name == "owned" else request.tensors.get(name)
            if sent is None or (tensor.shape, tensor.dtype) != (sent.shape, sent.dtype):
                raise DrodError(
                    f"The update of {where} has a tensor that was not asked for in that shape: {name}."
                )
    if not math.isfinite(reply.loss) or abs(reply.loss) > _DIVERGED_LOSS or not all_finite(reply.tensors):
        raise DrodError(
            f"Training diverged on {where}, with a mean loss of {reply.loss:.3g}; its update was not merged. "
            "Lower train.lr, and run into a new folder."
        )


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
