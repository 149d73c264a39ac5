"""When an update starts, and what it is to do."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from drod._utils.errors import DrodError
from drod.exchange.orders import Purpose
from drod.fleet.gate import MARGIN, NO_GATE
from drod.fleet.service.record import Batch, ServiceRecord
from drod.fleet.wire import Report
from drod.privacy.thresholds import counting_step, photos_to_outweigh_noise

MISSES_IN_A_ROW = 2
"""After so many, a site's photos are tried by themselves, and its own classes are named."""


@dataclass(frozen=True)
class UpdatePolicy:
    min_photos: int = 50
    """So many waiting photos, over all sites, start an update."""

    max_wait: float = 3600.0
    """So does one that has waited so many seconds."""

    margin: float = MARGIN
    """The points of accuracy that a tier may lose."""

    keep: int = 5
    """The versions that stay on disk."""

    def __post_init__(self) -> None:
        if not self.min_photos >= 1:
            raise DrodError(f"--min-photos must be 1 or more, not {self.min_photos}.")
        if not self.max_wait >= 0:
            raise DrodError(f"--max-wait is in seconds and must be 0 or more, not {self.max_wait:g}.")
        if not 0 <= self.margin <= NO_GATE:
            raise DrodError(f"--margin is in points of accuracy, from 0 to 100, not {self.margin:g}.")
        if not self.keep >= 1:
            raise DrodError(f"--keep is a number of versions, 1 or more, not {self.keep}.")


class Offer(NamedTuple):
    """What a client that is idle could bring."""

    report: Report
    waited: float = 0
    missed: int = 0
    is_resting: bool = False
    """Whether it has just held up an update. It can still judge."""


@dataclass(frozen=True)
class Work:
    purpose: Purpose = "learn"
    sites: Mapping[str, int] = field(default_factory=dict)
    """Those without which it cannot be done, each with the tier whose totals it changes."""

    retries: tuple[int, ...] = ()
    """The batches to try again."""

    leaving: tuple[int, ...] = ()
    """Those to take out."""

    rebuilt_tier: int | None = None


class Rebuild(NamedTuple):
    """What it takes to make one tier's totals anew."""

    sites: set[str]
    leaving: tuple[int, ...]
    revoked: list[str]
    """The sites with photos in the tier that can send nothing."""


def next_work(
    record: ServiceRecord, roster: Mapping[str, int], idle: Mapping[str, Offer], policy: UpdatePolicy
) -> Work | None:
    """What takes photos or classes out comes first, then retries, and then new photos."""
    if record.in_service and record.memo.aliases != record.kept[record.in_service].aliases:
        return Work("edit classes")
    offers = {site: offer for site, offer in idle.items() if not offer.is_resting}
    taking_out = _rebuild(record, roster, offers) or _removal(record, offers) or _erasure(record, offers)
    if taking_out:
        return taking_out
    # A site that is still being copied to keeps its photos together, but some folders never come to rest.
    free = {
        s: offer
        for s, offer in offers.items()
        if not offer.report.arriving or offer.waited >= policy.max_wait
    }
    lacks_judges = bool(awaited_judges(record, roster, offers))
    pending = [
        (number, batch) for number, batch in sorted(record.batches.items()) if batch.state == "to retry"
    ]
    retries = [
        (number, batch)
        for number, batch in pending
        if (batch.site not in roster or (batch.site in free and batch.id in free[batch.site].report.retries))
        and (batch.is_forced or not lacks_judges)
    ]
    if work := _fixed_retry(record, roster, dict(retries)):
        return work
    loose = {number: batch for number, batch in retries if not batch.total and batch.site in roster}
    if record.privacy.secure_aggregation and not record.privacy.adds_noise:
        return _secure_work(record, {} if lacks_judges and not loose else offers, loose)
    if loose:
        return _loose_retry(loose, offers)
    if lacks_judges:
        return None
    return (
        _noisy_work(record, roster, offers)
        if record.privacy.adds_noise
        else _new_photos(offers, free, policy)
    )


def awaited_judges(record: ServiceRecord, roster: Mapping[str, int], present: Iterable[str]) -> list[str]:
    """The absent clients without which the gate could not judge a batch, and so can judge no other."""
    here = set(present)
    for batch in record.batches.values():
        awaits = set(batch.awaits) if batch.state == "to retry" and not batch.is_forced else set()
        if awaits and awaits <= roster.keys() - here:
            return sorted(awaits)
    return []


def rebuilds(
    record: ServiceRecord, roster: Mapping[str, int], reports: Iterable[Report]
) -> dict[int, Rebuild]:
    """By tier. Totals are made anew where photos must leave them whose sums no client can send."""
    batches = record.batches
    tiers = {tier for report in reports for tier in report.rebuild}
    tiers |= {
        batch.tier for batch in batches.values() if batch.state == "to remove" and batch.site not in roster
    }
    restored = [batch for batch in batches.values() if batch.is_restored and batch.state == "to retry"]
    if not (record.is_exact and record.privacy.secure_aggregation):
        restored = []
    # The sum of all that was ever learnt is one that the server has seen before, unlike a part of a total.
    tiers |= {batch.tier for batch in restored if not batch.total and roster.keys() >= set(batch.members)}
    found = {}
    for tier in sorted(tiers):
        own = {number: batch for number, batch in batches.items() if batch.tier == tier}
        sites = {batch.site for batch in own.values() if batch.state == "learnt"}
        gone = sorted(sites - roster.keys())
        sites |= {site for batch in restored if batch.tier == tier for site in (batch.site, *batch.members)}
        leaving = tuple(number for number, batch in own.items() if batch.state == "to remove")
        sites |= {own[number].site for number in leaving}
        found[tier] = Rebuild(sites & roster.keys(), leaving, gone)
    return found


def photos_short_of_noise(record: ServiceRecord, reports: Iterable[Report]) -> int:
    """How many more photos those clients need, at most, for one update to outweigh its noise."""
    privacy = record.privacy
    counts = [max(report.steps * counting_step(privacy), len(report.ready)) for report in reports]
    draws = 1 if privacy.secure_aggregation else max(1, len(counts))
    return math.ceil(photos_to_outweigh_noise(privacy) * math.sqrt(draws)) - sum(counts)


def _rebuild(record: ServiceRecord, roster: Mapping[str, int], offers: Mapping[str, Offer]) -> Work | None:
    for tier, rebuild in rebuilds(record, roster, (offer.report for offer in offers.values())).items():
        sites = _with_company(record, rebuild.sites, offers)
        if not (rebuild.revoked or record.inherited) and sites is not None and rebuild.sites <= offers.keys():
            return Work("rebuild", dict.fromkeys(sites, tier), leaving=rebuild.leaving, rebuilt_tier=tier)
    return None


def _removal(record: ServiceRecord, offers: Mapping[str, Offer]) -> Work | None:
    sites: dict[str, int] = {}
    leaving = []
    for number, batch in record.batches.items() if not record.privacy.is_on else ():
        is_able = batch.site in offers and batch.tier not in offers[batch.site].report.rebuild
        if batch.state == "to remove" and is_able and sites.setdefault(batch.site, batch.tier) == batch.tier:
            leaving.append(number)
    return Work("remove", sites, leaving=tuple(leaving)) if leaving else None


def _erasure(record: ServiceRecord, offers: Mapping[str, Offer]) -> Work | None:
    for site, offer in offers.items():
        for tier in set(offer.report.erasing) - set(offer.report.rebuild):
            if sites := _with_company(record, {site}, offers):
                return Work("erase", dict.fromkeys(sites, tier))
    return None


def _with_company(record: ServiceRecord, sites: set[str], offers: Mapping[str, Offer]) -> list[str] | None:
    """`sites`, with as many others as the protocol of a secure total needs. Those add nothing to it."""
    minimum = record.privacy.min_clients if record.privacy.secure_aggregation else 0
    # A client of the same tier has its encoders already.
    tiers = {batch.tier for batch in record.batches.values() if batch.site in sites}
    alike = {batch.site for batch in record.batches.values() if batch.tier in tiers}
    others = sorted(offers.keys() - sites, key=lambda site: (site not in alike, site))
    chosen = [*sorted(sites), *others[: max(0, minimum - len(sites))]]
    return chosen if len(chosen) >= minimum else None


def _fixed_retry(record: ServiceRecord, roster: Mapping[str, int], ready: Mapping[int, Batch]) -> Work | None:
    """A total goes in as it was, once each of its clients has confirmed that it still fits."""
    for number, batch in ready.items():
        total = record.summed_with(number)
        is_whole = {other.site for other in total.values()} >= set(batch.members)
        if batch.total and is_whole and total.keys() <= ready.keys():
            sites = {other.site: other.tier for other in total.values() if other.site in roster}
            return Work(sites=sites, retries=tuple(total))
    return None


def _first_of_each_site(batches: Mapping[int, Batch]) -> dict[str, int]:
    return {batch.site: number for number, batch in reversed(list(batches.items()))}


def _loose_retry(batches: Mapping[int, Batch], offers: Mapping[str, Offer]) -> Work:
    """Each by itself, so that the gate judges it alone. Those that only a restore has undone go together."""
    restored = {number: batch for number, batch in batches.items() if batch.is_restored}
    numbers = list(_first_of_each_site(restored).values()) or [min(batches)]
    chosen = (batches[number] for number in numbers)
    return Work(sites={b.site: offers[b.site].report.retries[b.id] for b in chosen}, retries=tuple(numbers))


def _new_photos(offers: Mapping[str, Offer], free: Mapping[str, Offer], policy: UpdatePolicy) -> Work | None:
    having = {site: offer for site, offer in offers.items() if offer.report.ready}
    reliable = [site for site, offer in having.items() if offer.missed < MISSES_IN_A_ROW]
    for sites in (reliable, *([site] for site in having if site not in reliable)):
        own = [having[site] for site in sites]
        is_overdue = max((offer.waited for offer in own), default=-math.inf) >= policy.max_wait
        photos = sum(sum(offer.report.waiting.values()) for offer in own if not offer.report.arriving)
        if is_overdue or photos >= policy.min_photos:
            return Work(sites={site: having[site].report.ready[0] for site in sites if site in free})
    return None


def _secure_work(
    record: ServiceRecord, offers: Mapping[str, Offer], loose: Mapping[int, Batch]
) -> Work | None:
    """Each tier in which enough sites have something to add. A retry goes beside what the others bring."""
    retries = _first_of_each_site(loose)
    able = defaultdict(list)
    for site, offer in offers.items():
        retry = loose[retries[site]] if site in retries else None
        for tier in [offer.report.retries[retry.id]] if retry else offer.report.ready:
            able[tier].append(site)
    sites: dict[str, int] = {}
    for tier, names in sorted(able.items()):
        if len(left := [site for site in names if site not in sites]) >= record.privacy.min_clients:
            sites |= dict.fromkeys(left, tier)
    return (
        Work(sites=sites, retries=tuple(retries[site] for site in sites if site in retries))
        if sites
        else None
    )


def noisy_contributors(
    record: ServiceRecord, roster: Mapping[str, int], reports: Mapping[str, Report]
) -> list[str]:
    """Those of the clients that an update under `privacy.epsilon` would have, if their photos were enough."""
    if record.privacy.secure_aggregation:  # the more clients share the noise, the less of it there is
        tiers = [roster[site] for site in reports]
        return [site for site in reports if tiers.count(roster[site]) >= record.privacy.min_clients]
    # Each adds a whole draw of noise, so one with few photos may do more harm than good.
    having = [site for site, report in reports.items() if report.steps or report.ready]
    having.sort(key=lambda site: -reports[site].steps)
    groups = [having[:count] for count in range(len(having), 0, -1)]
    shortfalls = [
        max(0, photos_short_of_noise(record, (reports[site] for site in sites))) for sites in groups
    ]
    return groups[shortfalls.index(min(shortfalls))] if groups else []


def _noisy_work(record: ServiceRecord, roster: Mapping[str, int], offers: Mapping[str, Offer]) -> Work | None:
    sites = noisy_contributors(record, roster, {site: offer.report for site, offer in offers.items()})
    reports = [offers[site].report for site in sites]
    if photos_short_of_noise(record, reports) > 0 or not any(report.ready for report in reports):
        return None
    return Work(sites={site: roster[site] for site in sites})
