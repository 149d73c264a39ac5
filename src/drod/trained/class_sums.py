"""Sums of each class's features under the final model, from which a tier's rule gets its means."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from drod.answers.likeness import unit, weighted_means
from drod.answers.rule import UNCALIBRATED, Rule
from drod.data.dataset import Integers
from drod.exchange.messages import ClassSumsRequest
from drod.exchange.payload import Payload, is_like, under
from drod.exchange.query import CountsQuery
from drod.exchange.rounds import Exchange
from drod.exchange.transport import Instruction
from drod.nn.backbones import Layout
from drod.nn.engine import Runtime, Workers
from drod.nn.ladder import Ladder
from drod.nn.model import GlobalModel, TierModel
from drod.nn.tensors import prefixed
from drod.privacy.fixed_point import Arrays
from drod.trained.evaluation import outputs_in_batches
from drod.trained.local import ClientState, Shard
from drod.trained.messages import to_tensors

# So many give a mean that more would hardly move.
_MOST_OF_A_CLASS = 32
# Whole numbers add up alike in any order.
_STEPS = 2**14


def propose_rules(model: GlobalModel, exchange: Exchange) -> list[Rule]:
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
        most = _MOST_OF_A_CLASS * len(exchange.tiers)
        are_possible = (_is_possible(under(str(index), arrays), most) for index in range(len(tiers)))
        return None if all(are_possible) else "has impossible sums"

    by_tier = list(map(instruction, range(len(tiers))))
    asked = {name: by_tier[own] for name, own in exchange.tiers.items()}
    total = zeros
    for part in exchange.total(CountsQuery("the class means", asked, zeros, sums_fault)):
        total = {name: sums + part.reply[name] for name, sums in total.items()}

    totals = (under(str(index), total) for index in range(len(tiers)))
    return [
        Rule(UNCALIBRATED, *weighted_means(own["counts"], own["sums"] / _STEPS, own["squares"] / _STEPS**2))
        for own in totals
    ]


def sum_classes(
    request: ClassSumsRequest,
    payload: Payload,
    ladder: Ladder,
    photos: Sequence[Shard],
    runtime: Runtime,
    workers: Workers,
) -> Arrays:
    """A client's reply: for each tier, the totals that `weighted_means` takes, over its `photos`."""
    reply = _zeros(ladder)
    kernels = runtime.exact_kernels
    is_chosen = _first_of_each_class(np.concatenate([shard.labels for shard in photos]))
    chosen = np.split(is_chosen, np.cumsum([len(shard.labels) for shard in photos])[:-1])
    for index in request.tiers:
        model = TierModel.from_tensors(
            ladder.layouts[index], to_tensors(under(str(index), payload), runtime.device)
        )
        for shard, own in zip(photos, chosen, strict=True):
            label_of = dict(zip(shard.rows[own].tolist(), shard.labels[own].tolist(), strict=True))
            for rows, outputs in outputs_in_batches(model, shard.store, shard.rows[own], kernels, workers):
                steps = np.rint(_STEPS * unit(outputs.features)).astype(np.int64)
                labels = [label_of[row] for row in rows.tolist()]
                np.add.at(reply[f"{index}/counts"], labels, 1)
                np.add.at(reply[f"{index}/sums"], labels, steps)
                reply[f"{index}/squares"] += (steps**2).sum(axis=0)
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


def _is_possible(totals: Arrays, most_of_a_class: int) -> bool:
    counts = totals["counts"]
    largest = _STEPS * counts[:, None]
    return bool(
        ((counts >= 0) & (counts <= most_of_a_class)).all()
        and ((totals["sums"] >= -largest) & (totals["sums"] <= largest)).all()
        and ((totals["squares"] >= 0) & (totals["squares"] <= _STEPS**2 * counts.sum())).all()
    )


def _first_of_each_class(labels: Integers) -> np.ndarray:
    order = np.argsort(labels, kind="stable")
    place = np.empty(len(labels), np.int64)
    place[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return place < _MOST_OF_A_CLASS


def _zeros(ladder: Ladder) -> Arrays:
    def width(layout: Layout) -> int:
        return layout.widths[layout.wiring.exits[-1].inputs]

    classes = ladder.network.classes
    return {
        f"{index}/{name}": np.zeros(shape, np.int64)
        for index, features in enumerate(map(width, ladder.layouts))
        for name, shape in {"counts": (classes,), "sums": (classes, features), "squares": (features,)}.items()
    }
