"""What becomes of an update's version and batches."""

from collections.abc import Mapping
from itertools import count

from drod._utils.errors import listing
from drod.exchange.orders import Summary
from drod.fleet import gate
from drod.fleet.service.policy import Work
from drod.fleet.service.record import Batch, Kept, ServiceRecord, Version
from drod.fleet.service.update import Judgement, ServiceUpdate
from drod.fleet.service.versions import tier_scores
from drod.results.schema import Results

_WITHOUT_GATE = {
    "learn": "There was no earlier version to compare it with.",
    "erase": "Forgetting does not pass through the gate.",
    "remove": "Taking batches out does not pass through the gate.",
    "rebuild": "A tier's totals were made anew, which does not pass through the gate.",
    "edit classes": "Editing classes does not pass through the gate.",
}


def hold_doubted(record: ServiceRecord, summaries: Mapping[str, Summary]) -> list[int]:
    """List the sealed batches whose labels are in doubt, and return their numbers."""
    numbers = []
    for site, summary in summaries.items():
        if summary.doubt:
            numbers.append(number := record.next_batch)
            record.add_batch(number, Batch.of(site, summary, "held"))
            record.batches[number].reason = summary.doubt
    return numbers


def number_batches(record: ServiceRecord, work: Work, summaries: Mapping[str, Summary]) -> dict[int, Batch]:
    """The batches that an update is to learn. A retry keeps its number."""
    retried = {record.batches[number].origin: number for number in work.retries}
    learnt = {"state": "learnt", "reason": "", "is_restored": False, "awaits": []}
    batches = {
        n: record.batches[n].model_copy(update=learnt) for n in work.retries if record.batches[n].total
    }
    numbers = count(record.next_batch)
    for site, summary in summaries.items():
        number = retried.get(summary.origin)
        if number in batches or summary.doubt or not (summary.changes_model or summary.held_out):
            continue
        batches[number or next(numbers)] = batch = Batch.of(site, summary, "learnt")
        if number:
            batch.is_forced = record.batches[number].is_forced
            batch.time = record.batches[number].time
    return batches


def list_as_sent(record: ServiceRecord, batches: Mapping[int, Batch]) -> None:
    """A total's batches are fixed from now on, whatever becomes of the update."""
    for number, batch in batches.items():
        if batch.total:
            cut_short = {"state": "to retry", "reason": "Its update has not ended."}
            if number not in record.batches or record.batches[number].id != batch.id:
                record.add_batch(number, batch.model_copy(update=cut_short))


def kept_version(
    record: ServiceRecord, update: ServiceUpdate, judgement: Judgement | None, took_part: set[str]
) -> Kept:
    parent = record.kept.get(update.parent, Kept())
    debts = judgement.debts if judgement else parent.debts
    if judgement and gate.refuses(judgement.verdicts):  # a person has accepted the losses so far
        debts = []
    runs = {} if record.keeps_sums else parent.runs  # sums need nothing of earlier runs
    return Kept(
        runs=runs | dict.fromkeys(sorted(took_part), update.run), aliases=dict(update.aliases), debts=debts
    )


def decide(update: ServiceUpdate, results: Results, judgement: Judgement | None) -> Version:
    version = Version(
        parent=update.parent,
        outcome="accepted",
        reason=_WITHOUT_GATE[update.work.purpose],
        classes=len(results.classes),
        tiers=tier_scores(results),
    )
    if not judgement:
        return version
    version.gate = judgement.verdicts
    version.reason = gate.explain(version.gate)
    if judgement.unheard and not gate.refuses(version.gate):
        version.reason = (
            f"The gate could not judge it: the images of {listing(judgement.unheard)} did not count."
        )
    if gate.refuses(version.gate) or judgement.unheard:
        if is_forced(update):
            version.reason += " It was forced into service."
        else:
            version.outcome = "refused"
    return version


def is_forced(update: ServiceUpdate) -> bool:
    """Of one total, a person has forced all batches or none."""
    return all(batch.is_forced for batch in update.batches.values())


def await_judges(record: ServiceRecord, update: ServiceUpdate, absent: list[str]) -> None:
    """The batches are tried again once one of the `absent` is back."""
    for number, batch in update.batches.items():
        batch.state = "to retry"
        batch.awaits = absent
        batch.reason = f"The gate could not judge it without {listing(absent)}."
        record.add_batch(number, batch)


def record_outcome(
    record: ServiceRecord, update: ServiceUpdate, version: Version | None, kept: Kept | None, keep: int
) -> None:
    """`version` is None if no training photo changed, so that the model stays as it is.

    `kept` is given if the version is accepted.
    """
    is_refused = version is not None and kept is None
    if update.work.purpose == "learn" or not is_refused:
        order = 1 + max((batch.order for batch in record.batches.values()), default=0)
        for number, batch in update.batches.items():
            batch.version = update.version if version else update.parent
            batch.order = order
            record.add_batch(number, batch)
        version_batches = list(update.batches)
    else:  # the clients find by themselves that these changes are still to be made
        version_batches = []
    if not is_refused:
        _note_taken_out(record, update)
    if not version:
        return
    version.removed = list(update.work.leaving)
    version.batches = version_batches
    if kept:
        _put_in_service(record, update, kept, keep)
    else:
        _undo(record, update, version)
    record.add_version(version)


def describe(record: ServiceRecord, number: int) -> str:
    version = record.versions[number]
    batches = [(n, record.batches[n]) for n in version.batches]
    parts = [f"batch {n} ({batch.contents()})" for n, batch in batches]
    what = f", with {listing(parts)}" if parts else ""
    what += f", without batch {listing(version.removed)}" if version.removed else ""
    if version.outcome == "accepted":
        return f"Version {number} is in service{what}. {version.reason}"
    unit = "total" if record.privacy.secure_aggregation else "batch"
    is_retried = any(batch.state == "to retry" for _, batch in batches)
    then = f"Each {unit} is now tried by itself." if is_retried else "See drod fleet status."
    return f"Version {number} is refused{what}. {version.reason} {then}"


def _note_taken_out(record: ServiceRecord, update: ServiceUpdate) -> None:
    for number in update.work.leaving:
        record.batches[number].set_aside(f"Taken out in version {update.version}.")
    for batch in record.batches.values():
        is_rebuilt = batch.tier == update.work.rebuilt_tier and batch.site in update.work.sites
        if is_rebuilt and batch.is_restored and batch.state == "to retry":
            batch.state = "replaced"
            batch.reason = f"Its photos were summed anew for version {update.version}."
            batch.is_restored = False
            batch.total = 0


def _put_in_service(record: ServiceRecord, update: ServiceUpdate, kept: Kept, keep: int) -> None:
    """The versions that hold a batch or a photo go with it."""
    record.kept[update.version] = kept
    first = min((record.batches[number].version for number in update.work.leaving), default=update.version)
    if erasing := [batch.site for batch in update.batches.values() if batch.erases]:
        first = 0
        erasures = record.memo.erasures | dict.fromkeys(erasing, update.version)
        record.memo = record.memo.model_copy(update={"erasures": erasures})
        record.owed = [site for site in record.owed if site not in erasing]
    for number, earlier in record.versions.items():
        earlier.is_withdrawn |= number >= first and earlier.outcome == "accepted"
    numbers = [number for number in sorted(record.kept) if not first <= number < update.version]
    record.kept = {number: record.kept[number] for number in numbers[-keep:]}


def _undo(record: ServiceRecord, update: ServiceUpdate, version: Version) -> None:
    """If several batches could be at fault, each is tried again by itself, or with its secure total."""
    suspects = {batch.total or number for number, batch in update.batches.items() if batch.changes_model}
    cannot_part = record.privacy.secure_aggregation and not record.keeps_sums
    for number in version.batches:
        batch = record.batches[number]
        batch.set_aside(f"Version {update.version} was refused. {version.reason}")
        if not (cannot_part or suspects == {batch.total or number}):
            batch.state = "to retry"
    for number in version.removed:
        record.batches[number].state = "learnt"
    if update.work.purpose == "edit classes":
        record.set_aliases(record.kept[update.parent].aliases)
