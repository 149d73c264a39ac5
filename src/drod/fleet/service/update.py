"""One update: the driver extends the version in service with some batches, and the gate compares the two."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from drod.data.aliases import Aliases, ClassMap, places_among
from drod.data.names import one_spelling
from drod.exchange.messages import ClassList
from drod.exchange.orders import Share
from drod.fleet import gate
from drod.fleet.server_app.dispatcher import Dispatcher
from drod.fleet.server_app.judging import count_pairs
from drod.fleet.server_app.source import FleetClients
from drod.fleet.server_app.totals import Totals
from drod.fleet.service.policy import Work
from drod.fleet.service.record import Batch, ServiceRecord
from drod.learners import open_model
from drod.results.schema import read_results
from drod.runs.learner import Server, Update
from drod.settings import Settings


@dataclass
class ServiceUpdate:
    version: int
    parent: int
    run: str
    settings: Settings
    """Its roster has the clients with photos in the model or in `work`, each in the tier that it acts in."""

    roster: Mapping[str, int]
    """The fleet's own, when the update began."""

    aliases: Aliases
    work: Work
    shares: dict[str, Share]
    """Of the clients that must answer every request, since a batch is learnt whole or not at all."""

    batches: dict[int, Batch] = field(default_factory=dict)
    """Those that it learns, once they are sealed."""

    sealed: dict[str, str] = field(default_factory=dict)
    """The id of each client's batch, whatever became of that."""

    awaited: list[str] = field(default_factory=list)
    """The judges for whom it was put off."""


class Judgement(NamedTuple):
    verdicts: list[gate.TierVerdict]
    debts: list[gate.Debt]
    unheard: list[str]
    """The clients that were not counted for a tier which lacked images without them."""


class UpdateStart:
    """The `Start` of an update, whose clients are connected and have sealed their batches."""

    def __init__(self, update: ServiceUpdate, dispatcher: Dispatcher, totals: Totals) -> None:
        self.update = Update(update.work.purpose != "edit classes", update.work.rebuilt_tier)
        self.totals = totals
        self._update = update
        self._dispatcher = dispatcher
        self._known: tuple[str, ...] = ()

    def dispatcher(self, settings: Settings, plugin_digests: Mapping[str, str]) -> Dispatcher:
        return self._dispatcher

    def gather(self, dispatcher: Dispatcher) -> list[ClassList]:
        """One list for each batch. `Cat` and `cat` are one class in one batch too, as they are in two."""
        update = self._update
        lists = [
            ClassMap.of(list(batch.classes), update.aliases).classes for batch in update.batches.values()
        ]
        return [
            ClassList(classes=tuple(one_spelling(classes).values()), fingerprint=f"{update.run} {place}")
            for place, classes in enumerate(lists if any(lists) else [self._known])
        ]

    def go_on_from(self, server: Server, folder: Path) -> None:
        """The server's `--data` is the whole test set of every version, so no earlier image counts."""
        assert server.parent
        server.parent.pool_tasks()
        if server.parent.history.aliases != self._update.aliases:
            server.edit_classes(self._update.aliases)
        self._known = server.parent.history.classes

    @property
    def aliases(self) -> Aliases:
        return self._update.aliases

    def run_ids(self, settings: Settings) -> tuple[str, ...]:
        """Each client's orders name the runs that it goes on from."""
        return (self._update.run,)


def judge_update(
    record: ServiceRecord,
    update: ServiceUpdate,
    clients: FleetClients,
    in_service: Path,
    new: Path,
    margin: float,
) -> Judgement:
    """Compare the finished run in `new` with the version that it extends, tier by tier."""
    before = open_model(in_service)
    after = open_model(new)
    batches = update.batches.values()
    taught = places_among(
        [name for batch in batches for name in batch.classes], after.classes, update.aliases
    )
    new_classes = len(after.classes) - len(before.classes)
    # While sites rename a folder one after another, the others' images of it still have the old name.
    renamed = [name for batch in batches for name in batch.moved_from] if new_classes else []
    is_judged = ~np.isin(
        np.arange(len(before.classes)), places_among(renamed, before.classes, update.aliases)
    )
    debts = record.kept[update.parent].debts or [gate.Debt()] * after.tiers
    scored = read_results(in_service).tiers
    judgement = Judgement([], [], [])
    for tier, (counts, counted) in enumerate(count_pairs(clients, update.settings, before, after, new)):
        lacks_images = gate.lacks_images(counts, scored[tier].test_images)
        counts = counts * is_judged[:, np.newaxis]
        verdict = gate.judge(counts, before.classes, taught.tolist(), new_classes, margin, debts[tier])
        judgement.verdicts.append(verdict)
        judgement.debts.append(debts[tier].after(counts, before.classes))
        if lacks_images and clients.clients_score and margin < gate.NO_GATE:
            able = (
                site for site in record.judges() if update.settings.fleet.roster.get(site, tier + 1) <= tier
            )
            judgement.unheard.extend(site for site in able if site not in {*counted, *judgement.unheard})
    return judgement
