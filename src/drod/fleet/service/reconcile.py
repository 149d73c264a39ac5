"""Brings the server's record in line with its clients' reports. On its own photos, a client decides."""

from collections.abc import Callable, Mapping

from drod.data.aliases import present_name, with_alias
from drod.exchange.orders import BatchState, LostBatch, Memo
from drod.fleet.service.record import Batch, ServiceRecord
from drod.fleet.wire import Report

_BY_FINALITY: tuple[BatchState, ...] = ("to retry", "set aside", "discarded")


def reconcile(
    record: ServiceRecord,
    roster: Mapping[str, int],
    reports: Mapping[str, Report],
    is_stored: Callable[[int], bool],
) -> None:
    """In place. `reports` answer the latest handshake, and `is_stored` says if the server has a total."""
    for report in reports.values():
        if report.memo:
            _take_memo(record, report.memo)
    whole = {site: report for site, report in reports.items() if not report.lacks}
    for site, report in whole.items():
        for lost in report.lost:
            _take_back(record, site, lost)
        if not (report.lost or report.erasing or report.rebuild or "erasures" in report.waits):
            record.owed = [name for name in record.owed if name != site]
        for batch in record.batches_of(site).values():
            if batch.is_pending and not batch.total and batch.id in report.corrected:
                batch.state = "replaced"
                batch.reason = "All its photos were corrected, or have gone into other batches."
    for number, batch in record.batches.items():
        if batch.total and batch.is_pending and _must_part(record, number, roster, whole, is_stored):
            part_total(record, number)


def part_total(record: ServiceRecord, number: int) -> None:
    """Give up the total of that batch. Without noise, its photos can go into others that hide them."""
    for batch in record.summed_with(number).values():
        batch.total = 0
        if record.privacy.adds_noise:
            batch.state = "replaced"
            batch.reason = (
                "Its noisy sums cannot be repeated, and photos that have had noise are not sent again."
            )


def _take_memo(record: ServiceRecord, theirs: Memo) -> None:
    own = record.memo
    merged = own.merged(theirs)
    behind = [site for site, version in merged.erasures.items() if version > own.erasures.get(site, 0)]
    record.owed = sorted({*record.owed, *behind})
    if merged.edits > own.edits:
        # The version in service may have merged what a later rollback parted, which no edit can undo.
        aliases = dict(record.kept[record.in_service].aliases) if record.kept else {}
        for old, new in theirs.aliases.items():
            if (now := present_name(old, aliases)) not in (None, new):
                aliases = with_alias(aliases, str(now), new)
        merged = merged.model_copy(update={"aliases": aliases})
    record.memo = merged


def _take_back(record: ServiceRecord, site: str, lost: LostBatch) -> None:
    """List a batch again that this record is too old to have."""
    batch = Batch.of(site, lost.summary, lost.state)
    batch.is_restored = batch.is_forced = lost.was_learnt and lost.state == "to retry"
    batch.reason = batch.doubt or "The server's record lacked it, as after a restore."
    earlier = [number for number, own in record.batches_of(site).items() if own.origin == batch.origin]
    if any(record.batches[number].is_in_model or record.batches[number].id == batch.id for number in earlier):
        return
    is_free = lost.number and lost.number not in record.batches
    number = earlier[0] if earlier else lost.number if is_free else record.next_batch
    record.add_batch(number, batch)
    # The clients of one total may have last heard of it at different times.
    total = list(record.summed_with(number).values())
    if len(total) > 1 and all(other.state in _BY_FINALITY for other in total):
        state = max((other.state for other in total), key=_BY_FINALITY.index)
        was_learnt = state == "to retry" and any(other.is_restored for other in total)
        for other in total:
            other.state = state
            other.is_restored = other.is_forced = was_learnt


def _must_part(
    record: ServiceRecord,
    number: int,
    roster: Mapping[str, int],
    reports: Mapping[str, Report],
    is_stored: Callable[[int], bool],
) -> bool:
    batch = record.batches[number]
    report = reports.get(batch.site, Report())
    if batch.id in report.outdated:
        return True
    if batch.state != "to retry" or is_stored(batch.total):
        return False
    listed = {other.site for other in record.summed_with(number).values()}
    has_told_all = {site for site, own in reports.items() if not own.lost}
    return bool(
        batch.id in report.unrepeatable
        or not roster.keys() >= {batch.site, *batch.members}
        or has_told_all & set(batch.members) - listed
        or (record.privacy.secure_aggregation and len(batch.members) < record.privacy.min_clients)
    )
