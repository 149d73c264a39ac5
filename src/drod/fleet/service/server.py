"""The loop of a server that watches: wait for photos, run an update, judge it, and record the outcome.

Nothing counts until the record is replaced. So after a kill, an unfinished update is simply made again.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NoReturn

from drod._utils.display import Advance, Display
from drod._utils.errors import DrodError, listing
from drod._utils.files import is_system_fault
from drod.fleet import gate
from drod.fleet.link import Link
from drod.fleet.server_app.client_manager import ClientManager
from drod.fleet.server_app.dispatcher import Dispatcher
from drod.fleet.server_app.source import FleetClients
from drod.fleet.server_app.waiting import PutOff, WaitPolicy
from drod.fleet.service import outcomes
from drod.fleet.service.activity import read_activity
from drod.fleet.service.advice import missed_warnings, waits_for_clients
from drod.fleet.service.briefing import Briefing
from drod.fleet.service.policy import Offer, UpdatePolicy, Work, next_work
from drod.fleet.service.reconcile import reconcile
from drod.fleet.service.record import Batch, Kept, ServiceFolder, Version
from drod.fleet.service.totals import ServiceTotals
from drod.fleet.service.update import Judgement, ServiceUpdate, UpdateStart, judge_update
from drod.fleet.service.versions import build_patches, prune
from drod.fleet.wire import Report
from drod.learners import learner_for
from drod.runs.driver import drive
from drod.settings import Settings

# A client that has just left or is busy is likely to be ready in a moment, and its images judge the update.
_SECONDS_OF_GRACE = 30.0
_SECONDS_TO_HEAR = 60.0  # an idle client polls seldom
_SECONDS_AFTER_MISS = 15.0
_SECONDS_BETWEEN_WRITES = 30.0


class _ProgressOnly(Display):
    """Passes on progress alone. A run's notes and warnings are in its version's report."""

    def __init__(self, display: Display) -> None:
        self._display = display

    def warn(self, text: str) -> None:
        self.note(text)

    @contextmanager
    def progress(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
        with self._display.progress(title, total, done) as advance:
            yield advance


class Service:
    def __init__(
        self,
        folder: ServiceFolder,
        settings: Settings,
        link: Link,
        waiting: WaitPolicy,
        policy: UpdatePolicy,
        display: Display,
    ) -> None:
        self._folder = folder
        self._link = link
        self._waiting = waiting
        self._policy = policy
        self._display = display
        self._activity = read_activity(folder.path)
        self._briefing = Briefing(folder, settings, waiting.deadline, policy, self._activity.devices)
        self._clients = ClientManager(
            link, self._briefing.handshake, display, self._briefing, self._activity.devices, self._on_poll
        )
        self._idle_at: dict[str, float] = {}
        """When each client was last idle, or first missed."""
        self._resting: dict[str, float] = {}
        """Until when the photos of a client that held up an update wait. Under "", all work does."""
        self._reconciled: dict[str, Report] = {}
        self._written_status = ""
        self._written_at = -math.inf
        self._brief(None)

    def run(self) -> NoReturn:
        while True:
            self.step()

    def step(self) -> None:
        """Poll the clients, and make an update if one is due."""
        self._clients.poll()
        self._reconcile()
        if work := self._due_work():
            self._update(work)
        elif any(client.awaited for client in self._clients.connected.values()):
            self._link.pause(self._link.now() - self._clients.last_event)
        else:  # polling is costly, and no reply is on its way
            self._link.pause(math.inf)

    def _reconcile(self) -> None:
        """Take over what the clients' latest reports have and the record lacks, and then tell them anew."""
        briefing = self._briefing
        joined = filter(self._clients.has_joined, briefing.roster)
        reports = {name: self._clients.known[name].report for name in joined}
        news = {name: report for name, report in reports.items() if self._reconciled.get(name) is not report}
        self._reconciled = reports
        if not news:
            return
        trial = briefing.record.model_copy(deep=True)
        reconcile(trial, briefing.roster, reports, self._totals({}).is_stored)
        has_changed = trial != briefing.record
        if has_changed:
            with self._folder.editing() as record:
                reconcile(record, briefing.roster, reports, self._totals({}).is_stored)
        for name, report in news.items():
            if report.lost:
                self._display.warn(f"{name} has batches that the server's record lacks, as after a restore.")
            if report.lacks:
                self._display.warn(f"{name} lacks some of its batches, as after a restore, and gets copies.")
            ids = {batch.id for batch in trial.batches_of(name).values()}
            has_changed |= briefing.copies.keep(name, report, ids) or not ids.isdisjoint(report.lacks)
        if has_changed:
            self._brief(None)

    def _due_work(self) -> Work | None:
        now = self._link.now()
        known = self._clients.known
        record = self._briefing.record
        roster = self._briefing.roster
        idle = [name for name in roster if self._clients.is_idle(name) and not known[name].report.lacks]
        self._idle_at = {name: now if name in idle else self._idle_at.get(name, now) for name in roster}
        offers = {
            name: Offer(
                known[name].report,
                self._clients.waited(name),
                known[name].missed,
                now < self._resting.get(name, now),
            )
            for name in idle
        }
        if now < self._resting.get("", now) or not (work := next_work(record, roster, offers, self._policy)):
            self._say(" ".join(waits_for_clients(record, roster, known)) or "Waiting for photos.")
            return None
        # A client that has never connected may not have been installed yet.
        seen = [name for name in roster if name in known]
        absent = [name for name in seen if not known[name].is_connected]
        if len(seen) - len(absent) < self._waiting.needed(len(seen)):
            self._say(f"Waiting for {listing(absent)}, to make up the quorum.")
            return None
        is_settled = all(name in idle or now - at >= _SECONDS_OF_GRACE for name, at in self._idle_at.items())
        return work if is_settled else None

    def _update(self, work: Work) -> None:
        update = self._briefing.new_update(work)
        policy = self._waiting.for_update(update.shares)
        dispatcher = Dispatcher(self._clients, update.settings.fleet.members(), policy, self._display)
        self._brief(update)
        self._say(f"Making version {update.version}, with {listing(sorted(work.sites)) or 'no new photos'}.")
        try:
            self._briefing.check_update(self._briefing.record)
            self._await_batches(update, dispatcher)
            is_change = (
                work.leaving
                or work.purpose == "edit classes"
                or (work.purpose == "rebuild" and update.parent)
            )
            if is_change or any(batch.changes_model for batch in update.batches.values()):
                self._make_version(update, dispatcher)
            else:
                self._record_outcome(update, None, None)
        except PutOff as cause:
            self._display.warn(
                f"Version {update.version} is put off, and none of it enters the model: {cause}"
            )
        self._count_misses(update, dispatcher)
        self._brief(None)

    def _await_batches(self, update: ServiceUpdate, dispatcher: Dispatcher) -> None:
        """Wait for the clients to seal their batches, and note those in `update`."""
        clients = self._clients
        end = self._link.now() + _SECONDS_TO_HEAR + self._waiting.deadline
        while unheard := {name for name in update.shares if not clients.has_joined(name)}:
            if self._link.now() >= end:
                dispatcher.go_on_without(unheard, "sealing the batches")
            self._link.pause(self._link.now() - clients.last_event)
            clients.poll()
        reports = {name: clients.known[name].report for name in update.shares}
        summaries = {name: report.sealed for name, report in reports.items() if report.sealed}
        update.sealed = {name: summary.id for name, summary in summaries.items()}
        for name, summary in summaries.items():  # before any sums, so that a restored client learns of them
            self._briefing.copies.keep(name, reports[name], [summary.id])
        is_secure = update.settings.privacy.secure_aggregation and update.work.purpose == "learn"
        with self._folder.editing() as record:
            self._briefing.check_update(record)
            held = outcomes.hold_doubted(record, summaries)
            update.batches = outcomes.number_batches(record, update.work, summaries)
            brought = {
                batch.site for batch in update.batches.values() if batch.changes_model or not is_secure
            }
            idle = update.shares.keys() - brought if update.work.purpose in ("learn", "erase") else set()
            if not (is_secure and idle):
                outcomes.list_as_sent(record, update.batches)
        for number in held:
            self._display.warn(
                f"Batch {number} of {record.batches[number].site} is held. {record.batches[number].doubt}"
            )
        if (
            is_secure or not update.batches
        ):  # a client that only announces photos would keep the server spinning
            self._rest(idle - {record.batches[number].site for number in held}, _SECONDS_AFTER_MISS)
        if is_secure and idle:
            raise PutOff(f"{listing(sorted(idle))} had nothing for its total after all.")

    def _totals(self, batches: Mapping[int, Batch]) -> ServiceTotals:
        return ServiceTotals(self._folder, self._briefing.record.id, batches)

    def _make_version(self, update: ServiceUpdate, dispatcher: Dispatcher) -> None:
        out = self._folder.version(update.version)
        quiet = _ProgressOnly(self._display)
        clients = FleetClients(out, UpdateStart(update, dispatcher, self._totals(update.batches)), quiet)
        record = self._briefing.record
        learner = learner_for(update.settings)
        kept = None
        try:
            results = drive(learner, update.settings, out, clients, quiet)
            judgement = None
            if update.parent and update.work.purpose == "learn":
                in_service = self._folder.version(update.parent)
                judgement = judge_update(record, update, clients, in_service, out, self._policy.margin)
                self._wait_for_judges(update, judgement, dispatcher)
            version = outcomes.decide(update, results, judgement)
            heard = dispatcher.answered - dispatcher.late
            version.absent = [site for site in record.judges() if site not in heard and clients.clients_score]
            if version.outcome == "accepted":
                build_patches(out, set(self._briefing.roster.values()), update.settings.plugins)
                kept = outcomes.kept_version(record, update, judgement, dispatcher.answered)
                kept.without_photos = learner.classes_without_photos(out)
                version.classes -= len(kept.without_photos)
        except DrodError as error:
            self._link.online()  # raises if it is the link that failed
            if is_system_fault(error):
                raise
            version = Version(parent=update.parent, outcome="refused", reason=" ".join(str(error).split()))
            kept = None
            if update.work.purpose != "learn":  # no batch is set aside, so the same work is due again
                self._rest(update.shares or [""], self._waiting.deadline)
        self._record_outcome(update, version, kept)

    def _wait_for_judges(self, update: ServiceUpdate, judgement: Judgement, dispatcher: Dispatcher) -> None:
        """Put the update off if the gate lacked the images of clients that were away or late."""
        absent = [
            site
            for site in judgement.unheard
            if site in dispatcher.late or not self._clients.has_joined(site)
        ]
        if not absent or gate.refuses(judgement.verdicts) or outcomes.is_forced(update):
            return
        with self._folder.editing() as record:
            self._briefing.check_update(record)
            outcomes.await_judges(record, update, absent)
        update.awaited = absent
        raise PutOff(f"the gate cannot judge it without {listing(absent)}.")

    def _record_outcome(self, update: ServiceUpdate, version: Version | None, kept: Kept | None) -> None:
        with self._folder.editing() as record:
            self._briefing.check_update(record)
            outcomes.record_outcome(record, update, version, kept, self._policy.keep)
        if version:
            say = self._display.note if kept else self._display.warn
            say(outcomes.describe(record, update.version))

    def _rest(self, names: Iterable[str], seconds: float) -> None:
        self._resting |= dict.fromkeys(names, self._link.now() + seconds)

    def _count_misses(self, update: ServiceUpdate, dispatcher: Dispatcher) -> None:
        """A client whose miss has put an update off rests, twice as long each time."""
        for name, known in self._clients.known.items():
            if name in dispatcher.late:
                known.missed += 1
            elif name in dispatcher.answered:
                known.missed = 0
            if name in dispatcher.late & {*update.shares, *update.awaited}:
                rest = _SECONDS_AFTER_MISS * 2 ** min(known.missed - 1, 20)
                self._rest([name], min(rest, self._waiting.deadline * 6))
        late = sorted(dispatcher.late & self._clients.known.keys())
        for warning in missed_warnings(self._briefing.record, self._clients.known, late):
            self._display.warn(warning)

    def _brief(self, update: ServiceUpdate | None) -> None:
        """Have every client told of `update`, or that there is none, and delete what is no longer needed."""
        briefing = self._briefing
        briefing.refresh()
        briefing.update = update
        self._clients.greet_again()
        self._clients.announce(None, self._folder.version(briefing.record.in_service))
        self._idle_at |= dict.fromkeys(self._clients.connected, self._link.now())
        for revoked in self._clients.known.keys() - briefing.roster.keys():
            del self._clients.known[revoked]
        prune(self._folder, briefing.record)
        self._totals({}).prune(briefing.record)
        briefing.copies.prune({batch.id for batch in briefing.record.batches.values()})

    def _on_poll(self) -> None:
        """Follow the commands that have changed the record or the roster."""
        has_changed = self._briefing.refresh()
        if self._briefing.update:
            self._briefing.check_update(self._briefing.record)
        elif has_changed:
            self._brief(None)
        self._write_status()

    def _write_status(self) -> None:
        status = self._activity.to_json(with_times=False)
        if status != self._written_status or self._link.now() - self._written_at >= _SECONDS_BETWEEN_WRITES:
            self._activity.write(self._folder.path)
            self._written_status = status
            self._written_at = self._link.now()

    def _say(self, doing: str) -> None:
        if doing != self._activity.doing:
            self._activity.doing = doing
            self._display.note(doing)
