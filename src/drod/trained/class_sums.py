"""Sums of each class's features under the final model, from which a tier's rule gets its means."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from drod.answers.likeness import blank_frames, class_means, unit
from drod.answers.rule import Rule
from drod.data.dataset import Integers
from drod.exchange.messages import ClassSumsRequest
from drod.exchange.payload import Payload, is_like
from drod.exchange.query import CountsQuery
from drod.exchange.rounds import Exchange
from drod.exchange.transport import Instruction
from drod.nn.backbones import Layout
from drod.nn.engine import AnyKernels, Runtime, Workers
from drod.nn.ladder import Ladder
from drod.nn.model import GlobalModel, TierModel
from drod.nn.tensors import prefixed, under
from drod.privacy.fixed_point import Arrays
from drod.trained.evaluation import outputs_in_batches, outputs_of
from drod.trained.local import ClientState, Shard
from drod.trained.messages import to_tensors

# So many give a mean that more would hardly move.
_MOST_OF_A_CLASS = 32
# Whole numbers add up alike in any order.
_STEPS = 2**14


def propose_rules(
    model: GlobalModel, exchange: Exchange, kernels: AnyKernels, workers: Workers
) -> list[Rule]:
    """Each tier's rule, with its means and no calibration."""
    tiers = [model.tier_model(index) for index in range(len(model.tiers))]
    zeros = _zeros(model.ladder)
    reply_bytes = sum(array.nbytes for array in zeros.values())

    def instruction(own: int) -> Instruction:
        usable = tuple(range(own, len(tiers)))
        parts = (prefixed(str(index), tiers[index].to_tensors()) for index in usable)
        payload = {name: tensor for part in parts for name, tensor in part.items()}
        return Instruction(ClassSumsRequest(tiers=usable), payload, reply_bytes)

    def sums_fault(arrays: Arrays) -> str | None:
        if not is_like(arrays, zeros):
            return "has sums of the wrong shape"
        most = _MOST_OF_A_CLASS * _STEPS * len(exchange.tiers)
        is_possible = all(-most <= sums.min() <= sums.max() <= most for sums in arrays.values())
        return None if is_possible else "has impossible sums"

    by_tier = list(map(instruction, range(len(tiers))))
    asked = {name: by_tier[own] for name, own in exchange.tiers.items()}
    total = zeros
    for part in exchange.total(CountsQuery("the class means", asked, zeros, sums_fault)):
        total = {name: sums + part.reply[name] for name, sums in total.items()}

    frames = blank_frames(model.ladder.network.image_size)
    blanks = (outputs_of(tier, frames, kernels, workers).features for tier in tiers)
    return [Rule(means=class_means([total[f"sums/{index}"]], own)) for index, own in enumerate(blanks)]


def sum_classes(
    request: ClassSumsRequest,
    payload: Payload,
    ladder: Ladder,
    photos: Sequence[Shard],
    runtime: Runtime,
    workers: Workers,
) -> Arrays:
    """A client's reply: for each tier, [classes, features] of features of length 1, over its `photos`."""
    reply = _zeros(ladder)
    tensors = to_tensors(payload, runtime.device)
    kernels = runtime.exact_kernels
    is_chosen = _first_of_each_class(np.concatenate([shard.labels for shard in photos]))
    chosen = np.split(is_chosen, np.cumsum([len(shard.labels) for shard in photos])[:-1])
    for index in request.tiers:
        model = TierModel.from_tensors(ladder.layouts[index], under(str(index), tensors))
        for shard, own in zip(photos, chosen, strict=True):
            label_of = dict(zip(shard.rows[own].tolist(), shard.labels[own].tolist(), strict=True))
            for rows, outputs in outputs_in_batches(model, shard.store, shard.rows[own], kernels, workers):
                steps = np.rint(_STEPS * unit(outputs.features)).astype(np.int64)
                np.add.at(reply[f"sums/{index}"], [label_of[row] for row in rows.tolist()], steps)
    return reply


def held_photos(
    images: Tensor, labels: Integers, shards: Sequence[Integers], earlier: ClientState | None
) -> list[Shard]:
    """A client's images of this run, and in an extension its buffer, for the `earlier` classes."""
    rows = np.concatenate(shards)
    photos = [Shard(images, rows, labels[rows])]
    if earlier:
        photos.append(Shard(earlier.images, np.arange(len(earlier.labels)), earlier.labels.numpy(force=True)))
    return photos


def _first_of_each_class(labels: Integers) -> np.ndarray:
    order = np.argsort(labels, kind="stable")
    place = np.empty(len(labels), np.int64)
    place[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return place < _MOST_OF_A_CLASS


def _zeros(ladder: Ladder) -> Arrays:
    def width(layout: Layout) -> int:
        return layout.widths[layout.wiring.exits[-1].inputs]

    return {
        f"sums/{index}": np.zeros((ladder.network.classes, width(layout)), np.int64)
        for index, layout in enumerate(ladder.layouts)
    }
