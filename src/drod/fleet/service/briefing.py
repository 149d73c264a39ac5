"""What the server tells each client, from the record, the roster and the update under way."""

import math
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from drod._utils.errors import DrodError, listing
from drod.exchange.messages import Plan
from drod.exchange.orders import Listed, Orders, Share
from drod.exchange.payload import prefixed
from drod.fleet import gate, wire
from drod.fleet.folders.reading import FLEET_TOML, ServerFolder
from drod.fleet.server_app.client_manager import KnownClient
from drod.fleet.server_app.record import read_record
from drod.fleet.server_app.waiting import PutOff
from drod.fleet.service.copies import Copies
from drod.fleet.service.policy import UpdatePolicy, Work
from drod.fleet.service.record import Batch, ServiceFolder, ServiceRecord
from drod.fleet.service.update import ServiceUpdate
from drod.fleet.service.versions import onnx_patch
from drod.fleet.shared_settings import handshake
from drod.learners import learner_for, open_model
from drod.privacy.fixed_point import Arrays
from drod.results.schema import read_results
from drod.settings import Settings, load_settings
from drod.settings.keys import with_true_counts


class Briefing:
    def __init__(
        self,
        folder: ServiceFolder,
        settings: Settings,
        deadline: float,
        policy: UpdatePolicy,
        known: Mapping[str, KnownClient],
    ) -> None:
        self._folder = folder
        self._deadline = deadline
        self._policy = policy
        self._known = known
        self.record = folder.read()
        self.copies = Copies(folder.path)
        self._home = ServerFolder.find(Path(self.record.server))
        self._settings, self._plugin_digests = learner_for(settings).resolve(settings)
        self.update: ServiceUpdate | None = None
        self._plan: Plan | None = None
        self._accuracy: list[dict[str, float]] = []
        """For each tier of the version in service, as in `Orders`."""

        self._stamp: object = None

    @property
    def roster(self) -> dict[str, int]:
        return self._settings.fleet.roster

    def new_update(self, work: Work) -> ServiceUpdate:
        record = self.record
        holders = {batch.site for batch in record.batches.values() if batch.is_in_model}
        roster = {name: tier for name, tier in self.roster.items() if name in holders or record.inherited}
        own: dict[str, Any] = {
            "fleet.roster": roster | dict(work.sites) or self.roster,
            "seed": (self._settings.seed + record.next_version - 1) % 2**63,
        }
        if record.privacy.secure_aggregation:  # or an update that is made anew would repeat each site's reply
            own["seed"] = secrets.randbits(63)
        if record.in_service:
            own["data.extends"] = str(parent := self._folder.version(record.in_service))
            if self._settings.fleet.limits:
                own["fleet.budgets"] = read_results(parent).config.fleet.budgets
        return ServiceUpdate(
            version=record.next_version,
            parent=record.in_service,
            run=record.id + secrets.token_hex(4),
            settings=with_true_counts(load_settings(self._settings, own)),
            roster=self.roster,
            aliases=record.memo.aliases,
            work=work,
            shares=self._shares(work),
        )

    def refresh(self) -> bool:
        """Read the record and the roster again if either has changed, and say whether it had."""
        stamp: object = self._stamp
        with suppress(OSError):  # an editor may be replacing the roster
            roster = (self._home.path / FLEET_TOML).stat()
            stamp = self._folder.stamp(), roster.st_ino, roster.st_mtime_ns
        if stamp == self._stamp:
            return False
        self._stamp = stamp
        self.record = self._folder.read()
        with suppress(DrodError):  # the link warns of a damaged roster, and keeps the last good one too
            self._settings = load_settings(self._settings, {"fleet.roster": self._home.fleet_file().roster})
        run = self._folder.version(self.record.in_service)
        stored = read_record(run)
        if self.record.in_service and not stored:
            raise DrodError(f"{run} is lost. Restore it, or roll back.")
        if stored and stored.plan != self._plan:
            results = read_results(run)
            self._accuracy = [
                gate.expected_accuracy(results.classes, tier.test_hits, tier.test_images)
                for tier in results.tiers
            ]
        self._plan = stored.plan if stored else None
        return True

    def check_update(self, record: ServiceRecord) -> None:
        """Put the update off if a command or a restore has overtaken it."""
        if not (update := self.update):
            return
        if record.in_service != update.parent:
            raise PutOff(f"version {record.in_service} was put in service meanwhile.")
        if record.memo.aliases != update.aliases:
            raise PutOff("classes were edited meanwhile.")
        members = update.settings.fleet.roster
        if gone := [name for name in update.shares if name not in self.roster]:
            raise PutOff(f"{listing(gone)} was revoked meanwhile.")
        if moved := [name for name in members if self.roster.get(name) not in (None, update.roster[name])]:
            raise PutOff(f"{listing(moved)} has changed its tier meanwhile.")
        for number in {*update.work.retries, *update.batches} & record.batches.keys():
            if record.batches[number].state == "discarded":
                raise PutOff(f"batch {number} was discarded meanwhile.")
        for name, known in self._known.items():
            sealed = known.report.sealed.id if known.report.sealed else ""
            is_restored = known.report.lacks or sealed != update.sealed.get(name, sealed)
            if (name in update.shares and is_restored) or self._is_ahead(known.report):
                raise PutOff(f"the records of {name} and of the server must first be brought in line.")

    def handshake(self, name: str) -> wire.Handshake | wire.Refusal:
        record = self.record
        if (tier := self.roster.get(name)) is None:
            return wire.Refusal(reason="It is revoked.")
        own = record.batches_of(name)
        copied = self.copies.batches()
        lacking = [
            batch
            for batch in own.values()
            if batch.id in copied and batch.id in self._known[name].report.lacks
        ]
        latest = record.kept[record.in_service].runs.get(name) if record.kept else None
        is_tested = self._plan and not record.privacy.adds_noise and self._policy.margin < gate.NO_GATE
        orders = Orders(
            service=record.id,
            tier=tier,
            memo=record.memo,
            batches={
                batch.id: self._listed(number, batch, batch.id in copied) for number, batch in own.items()
            },
            copies=self.copies.of_batches(
                batch.id for batch in sorted(lacking, key=lambda batch: batch.order)
            ),
            forgotten=self.copies.forgotten(name),
            parents=tuple(filter(None, (latest, *record.inherited))),
            kept=tuple(kept.runs[name] for kept in record.kept.values() if name in kept.runs),
            inherited=tuple(record.inherited),
            inherited_batches=tuple(record.inherited_batches.get(name, ())),
            inherited_tier=record.inherited_tiers.get(name, tier),
            first_classes=tuple(record.first_classes),
            accuracy=self._accuracy[tier] if is_tested else {},
            min_photos=self._policy.min_photos,
            max_wait=self._policy.max_wait if math.isfinite(self._policy.max_wait) else None,
        )
        settings = self._settings
        if (update := self.update) and name in update.settings.fleet.roster:
            settings = update.settings
            orders = orders.model_copy(update={"update": update.run, "share": update.shares.get(name)})
        return handshake(settings, self._plugin_digests, name, orders)

    def plan_in_service(self) -> Plan | None:
        """None also while the version may hold a photo that was forgotten, as after a restore."""
        is_behind = any(self._is_ahead(known.report) for known in self._known.values())
        return None if is_behind or self.record.owed_erasure(self.roster) else self._plan

    def model_in_service(self, name: str) -> tuple[wire.FinalModel, Arrays]:
        run = self._folder.version(self.record.in_service)
        tier = self.roster[name]
        model = prefixed("model", open_model(run).tier_arrays(tier))
        patch = prefixed("onnx", onnx_patch(run, tier, self._settings.plugins))
        return wire.FinalModel(version=self.record.in_service), model | patch

    def _is_ahead(self, report: wire.Report) -> bool:
        return bool(report.memo and self.record.memo.merged(report.memo) != self.record.memo)

    def _shares(self, work: Work) -> dict[str, Share]:
        record = self.record
        privacy = record.privacy
        retries = {record.batches[number].site: record.batches[number] for number in work.retries}
        is_fixed = work.purpose == "learn" and record.keeps_sums and privacy.is_on
        totals: dict[tuple[str, ...], int] = {}
        shares = {}
        for site, tier in work.sites.items():
            members: tuple[str, ...] = ()
            if privacy.secure_aggregation:  # with noise, all tiers make one total
                members = tuple(name for name, own in work.sites.items() if privacy.adds_noise or own == tier)
            total = totals.setdefault(members or (site,), 1 + secrets.randbits(48)) if is_fixed else 0
            if (retry := retries.get(site)) and retry.total:
                total = retry.total
                members = retry.members
            leaving = (record.batches[number] for number in work.leaving)
            shares[site] = Share(
                purpose=work.purpose,
                tier=tier,
                retry=retry.id if retry else None,
                leaving=tuple(batch.id for batch in leaving if batch.site == site),
                total=total,
                members=members,
                seconds=self._deadline / 2,
            )
        return shares

    def _listed(self, number: int, batch: Batch, has_copy: bool) -> Listed:
        return Listed(
            number=number,
            state=batch.state,
            tier=batch.tier,
            order=batch.order,
            is_settled=self.record.is_settled(batch),
            is_restored=batch.is_restored,
            is_fixed=bool(batch.total),
            was_summed=bool(batch.version),
            has_copy=has_copy,
        )
