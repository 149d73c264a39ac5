"""The server's side of the gate: it has two models compared, by the clients or on its own test set."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from drod.data.dataset import Integers
from drod.data.scenario import HeldOut
from drod.exchange.messages import GateRequest
from drod.exchange.payload import is_like, prefixed
from drod.exchange.query import CountsQuery
from drod.exchange.rounds import Exchange
from drod.exchange.transport import Instruction
from drod.fleet import gate
from drod.fleet.server_app.source import FleetClients
from drod.methods.clock import Clock
from drod.privacy.fixed_point import Arrays
from drod.runs.held_out import read_held_out
from drod.runs.model import Floats, Model, chunks
from drod.settings import Settings

_LAST_ROUND = 10**8
"""Names the gate's secure totals, as if of a round after all others."""


class PairedCounts(NamedTuple):
    """Of one tier."""

    counts: Integers
    """The total of `gate.paired_counts`."""

    clients: set[str]
    """Those whose images are in it."""


def count_pairs(
    clients: FleetClients, settings: Settings, before: Model, after: Model, run: Path
) -> Iterator[PairedCounts]:
    """For each tier. `after` is the model of the finished `run`, and begins with `before`'s classes."""
    if clients.clients_score:
        exchange = Exchange(clients.transport, settings)
        exchange.begin_round(Clock(task=0, round=0, rounds=1, elapsed=_LAST_ROUND))
        return _ask_clients(exchange, before, after)
    return _count_on_server(read_held_out(run), before, after)


def _ask_clients(exchange: Exchange, before: Model, after: Model) -> Iterator[PairedCounts]:
    zeros = {"counts": np.zeros((len(before.classes), gate.COLUMNS), np.int64)}

    def counts_fault(arrays: Arrays) -> str | None:
        if not is_like(arrays, zeros):
            return "has counts of the wrong shape"
        return None if gate.are_possible(arrays["counts"]) else "has impossible counts"

    for tier in range(after.tiers):
        request = GateRequest(tier=tier, old_classes=len(before.classes), classes=len(after.classes))
        models = prefixed("before", before.tier_arrays(tier)) | prefixed("after", after.tier_arrays(tier))
        asked = dict.fromkeys(exchange.able_to_run(tier), Instruction(request, models))
        parts = list(exchange.total(CountsQuery("the gate", asked, zeros, counts_fault, is_essential=True)))
        total = sum((part.reply["counts"] for part in parts), zeros["counts"])
        yield PairedCounts(total, {client for part in parts for client in part.clients})


def _count_on_server(test_set: HeldOut, before: Model, after: Model) -> Iterator[PairedCounts]:
    rows = np.flatnonzero(test_set.labels < len(before.classes))

    def logits(model: Model, tier: int) -> Floats:
        found = (outputs.scores for outputs in map(model.tier(tier).outputs, chunks(test_set.images, rows)))
        return np.concatenate([np.zeros((0, len(model.classes)), np.float32), *found])

    for tier in range(after.tiers):
        counts = gate.paired_counts(test_set.labels[rows], logits(before, tier), logits(after, tier))
        yield PairedCounts(counts, set())
