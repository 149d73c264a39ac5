"""Statistics over seeds, and their entries in a table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from drod.results.document import UNDEFINED, Entry, Quantity
from drod.results.labels import decimal
from drod.studies.report.series import Series

CONFIDENCE = 0.95
MISSING = Quantity("missing")
NOT_RUN = Quantity(UNDEFINED)

BySeed = Mapping[int, float]


@dataclass(frozen=True)
class Lead:
    """One arm's score minus another's, over the seeds that both finished."""

    mean: float
    interval: tuple[float, float] | None
    won: int
    seeds: int


def mean_and_sd(scores: BySeed) -> tuple[float, float]:
    """The sample standard deviation. Either is NaN where there are too few seeds."""
    values = list(scores.values())
    return fmean(values) if values else math.nan, stdev(values) if len(values) > 1 else math.nan


def paired_lead(ours: BySeed, theirs: BySeed) -> Lead | None:
    """Seeds differ by more than methods do, so Student's interval is taken on the differences."""
    from scipy.special import stdtrit  # slow to import, and a run's own report has no use for it

    differences = {seed: score - theirs[seed] for seed, score in ours.items() if seed in theirs}
    if not (seeds := len(differences)):
        return None
    mean, sd = mean_and_sd(differences)
    margin = float(stdtrit(seeds - 1, (1 + CONFIDENCE) / 2)) * sd / math.sqrt(seeds)
    interval = (mean - margin, mean + margin) if seeds > 1 else None
    return Lead(mean, interval, sum(difference > 0 for difference in differences.values()), seeds)


def spread(series: Series, scores: BySeed) -> Quantity:
    if not scores:
        return NOT_RUN if series.runs else MISSING
    mean, sd = mean_and_sd(scores)
    if math.isnan(sd):
        return Quantity(decimal(mean), {"mean": mean, "sd": None})
    return Quantity(f"{decimal(mean)} ± {sd:.1f}", {"mean": mean, "sd": sd})


def spread_and_count(series: Series, scores: BySeed) -> Quantity:
    """For a table with no column of seeds, in which a mean over too few would pass unseen."""
    entry = spread(series, scores)
    return replace(entry, text=f"{entry.text} ({len(scores)})") if scores and series.missing else entry


def with_best(rivals: Sequence[Quantity], sign: int = 1) -> list[Quantity]:
    """Mark the highest mean, or with a `sign` of −1 the lowest, if it has anything to beat."""
    means = [one.parts.get("mean") for one in rivals]
    known = [mean for mean in means if mean is not None]
    if len(known) < 2:
        return list(rivals)
    best = max(known, key=lambda mean: sign * mean)
    return [replace(one, best=mean == best) for one, mean in zip(rivals, means, strict=True)]


def out_of(count: int, total: int) -> Quantity:
    return Quantity(f"{count} of {total}", {"": count, "of": total})


def seed_count(series: Series) -> Quantity:
    entry = out_of(len(series.runs), len(series.runs) + len(series.missing))
    return entry if series.missing else replace(entry, text=str(len(series.runs)))


def lead_entries(lead: Lead | None) -> list[Entry]:
    """The lead, its interval, and the seeds won."""
    if lead is None:
        return [MISSING, NOT_RUN, NOT_RUN]
    interval = NOT_RUN
    if lead.interval:
        low, high = lead.interval
        interval = Quantity(f"[{decimal(low, '+.1f')}, {decimal(high, '+.1f')}]", {"low": low, "high": high})
    return [Quantity(decimal(lead.mean, "+.1f"), {"": lead.mean}), interval, out_of(lead.won, lead.seeds)]
