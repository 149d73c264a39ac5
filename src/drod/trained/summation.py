"""The trained learner under secure aggregation: from replies to arrays that add up, and back.

The merge is linear, so a tier's weighted mean, with the sum of the weights, can stand for all its replies.
"""

import numpy as np
import torch
from torch import Tensor

from drod._utils.errors import DrodError
from drod.exchange.transport import Contribution, without_noise
from drod.methods.experiment import Experiment
from drod.nn.backbones import CLASSES
from drod.nn.ladder import Ladder
from drod.nn.pretrained.survey import empty_survey
from drod.nn.tensors import Tensors, under
from drod.privacy.fixed_point import Arrays, Form, form_of
from drod.trained.messages import Reply, Request

# Where clients weigh alike, this takes the place of the examples, so that changes are rounded as finely.
_EQUAL_WEIGHT = 256


class Pool:
    """For the replies to `request`, and to the same request of the other clients of its tier."""

    def __init__(self, request: Request, experiment: Experiment, ladder: Ladder) -> None:
        self._request = request
        self._scheme = experiment.scheme
        self._continual = experiment.continual
        layout = ladder.layouts[request.tier]
        sent = request.tensors
        self._weighed_by: dict[str, str] = {}
        """For each tensor that is averaged with weights, the name of the array that has those."""
        if request.kind == "train":
            self._like = request.returned_from_training()
            for name, axes in layout.axes.items():
                is_row = self._scheme.masks_labels() and axes[0] == CLASSES
                self._weighed_by[f"weights/{name}"] = "owned" if is_row else "weight"
            for name in under("statistics", sent):
                self._weighed_by[f"statistics/{name}"] = f"statistics/{name.partition('/')[0]}"
            self._weighed_by |= {name: "clients" for name in sent if name.startswith("shared/")}
        elif request.kind in ("survey", "recalibrate"):
            self._like = empty_survey(layout) if request.kind == "survey" else layout.initial_statistics()
            self._weighed_by = dict.fromkeys(self._like, "examples")
        else:
            question = under("question", sent)
            weights = under("weights", sent)
            self._like = self._continual.answer_like(question, weights, request.classes)
            if self._continual.averages_answers:  # the merge leaves out a tensor that an answer lacks
                self._weighed_by = {name: f"answers/{name}" for name in self._like}

    def form(self) -> Form:
        return form_of(self.contribution(Reply(0)))

    def contribution(self, reply: Reply) -> Arrays:
        """What one client adds. Changes of weights take 32 bits, and the rest 64."""
        weights = self._weights(reply)
        arrays = {f"divisors/{name}": np.asarray(weight, np.int64) for name, weight in weights.items()}
        arrays["loss"] = np.array(reply.examples * reply.loss, np.float64)
        for name, like in self._like.items():
            dtype = np.float32 if (is_change := self._is_change(name)) else np.float64
            if (tensor := reply.tensors.get(name)) is None:
                arrays[f"tensors/{name}"] = np.zeros(like.shape, dtype)
                continue
            if tensor.shape != like.shape:
                raise DrodError(f"The answer's {name} does not have the shape that answer_like gives it.")
            values = (tensor - like if is_change else tensor.double()).numpy(force=True)
            factor = _by_row(weights.get(self._weighed_by.get(name, ""), 1), values)
            arrays[f"tensors/{name}"] = np.asarray(values * factor.astype(dtype), dtype)
        if self._request.kind == "answer" and (others := reply.tensors.keys() - self._like.keys()):
            raise DrodError(f"The answer has {min(others)}, and answer_like does not.")
        return arrays

    def reply(self, total: Arrays) -> Reply:
        """From the decoded total of some contributions."""
        weights = {name: total[f"divisors/{name}"] for name in self._weights(Reply(0))}
        device = self._request.classes.current.device
        tensors: Tensors = {}
        for name, like in self._like.items():
            weight = weights.get(self._weighed_by.get(name, ""), 1)
            if not np.any(weight) and not self._is_change(name):
                continue  # no client sent it, as with the statistics of a tier that none drew
            mean = total[f"tensors/{name}"] / _by_row(np.maximum(weight, 1), total[f"tensors/{name}"])
            tensor = torch.as_tensor(mean if like.is_floating_point() else np.rint(mean)).to(
                device, like.dtype
            )
            tensors[name] = like + tensor if self._is_change(name) else tensor
        examples = int(weights["examples"])
        whole = max(1, int(weights["weight"]))
        shares: dict[str, Tensor] = {
            name: torch.as_tensor(part / whole).to(device, torch.float32)
            for name, part in weights.items()
            if name.startswith(("owned", "statistics/"))
        }
        return Reply(
            examples, tensors, float(total["loss"]) / max(1, examples), int(weights["clients"]), shares
        )

    def _is_change(self, name: str) -> bool:
        return self._request.kind == "train" and name.startswith("weights/")

    def _weights(self, reply: Reply) -> dict[str, int | np.ndarray]:
        weight = reply.examples if self._scheme.weighs_by_examples else _EQUAL_WEIGHT
        weights: dict[str, int | np.ndarray] = {"clients": 1, "examples": reply.examples, "weight": weight}
        for name, key in self._weighed_by.items():
            if key == "owned":
                owned = reply.tensors.get("owned", self._request.classes.current)
                weights[key] = weight * owned.numpy(force=True)
            elif key.startswith("statistics/"):
                weights[key] = weight * (name in reply.tensors)
            elif key.startswith("answers/"):
                weights[key] = reply.examples * (name in reply.tensors)
        return weights


def contribution_of(
    request: Request, reply: Reply, experiment: Experiment, ladder: Ladder
) -> Contribution | None:
    """A client's `reply` as its part of a secure total, or None if it had no images."""
    if not reply.examples:
        return None
    return without_noise(lambda: Pool(request, experiment, ladder).contribution(reply))


def _by_row(weight: int | np.ndarray, values: np.ndarray) -> np.ndarray:
    """One weight, or one for each row of `values`, in a shape that multiplies them."""
    return np.reshape(weight, (-1, *[1] * (values.ndim - 1)) if np.ndim(weight) else ())
