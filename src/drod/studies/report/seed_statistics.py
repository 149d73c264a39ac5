"""Means, standard deviations and paired confidence intervals over seeds, and their table entries."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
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
    """The mean and the sample standard deviation. Either is NaN if there are too few seeds."""
    values = list(scores.values())
    return fmean(values) if values else math.nan, stdev(values) if len(values) > 1 else math.nan


@cache
def critical_t(degrees: int) -> float:
    """The t for which Student's distribution with these degrees of freedom has `CONFIDENCE` within ±t."""
    low, high, odd = 0.0, math.pi / 2, degrees % 2
    # Bisect on atan(t / √degrees), in which that mass is a finite sum (Abramowitz and Stegun, 26.7.3–4).
    while low < (angle := (low + high) / 2) < high:
        mass, term = odd * angle, math.sin(angle) * math.cos(angle) ** odd
        for power in range(odd, degrees - 1, 2):
            mass += term
            term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
        low, high = (angle, high) if mass < CONFIDENCE * (math.pi / 2) ** odd else (low, angle)
    return math.sqrt(degrees) * math.tan(angle)


def paired_lead(ours: BySeed, theirs: BySeed) -> Lead | None:
    """The mean of `ours` − `theirs` paired by seed, with Student's interval. None without a pair."""
    differences = {seed: score - theirs[seed] for seed, score in ours.items() if seed in theirs}
    if not (seeds := len(differences)):
        return None
    mean, sd = mean_and_sd(differences)
    margin = critical_t(seeds - 1) * sd / math.sqrt(seeds)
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
    """Like `spread`, with the number of seeds in brackets if some are missing."""
    entry = spread(series, scores)
    return replace(entry, text=f"{entry.text} ({len(scores)})") if scores and series.missing else entry


def with_best(rivals: Sequence[Quantity], sign: int = 1) -> list[Quantity]:
    """`rivals` with the highest mean marked best (the lowest if `sign` is −1), if two or more have one."""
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
    """Three table entries: the lead, its interval, and the seeds won."""
    if lead is None:
        return [MISSING, NOT_RUN, NOT_RUN]
    interval = NOT_RUN
    if lead.interval:
        low, high = lead.interval
        interval = Quantity(f"[{decimal(low, '+.1f')}, {decimal(high, '+.1f')}]", {"low": low, "high": high})
    return [Quantity(decimal(lead.mean, "+.1f"), {"": lead.mean}), interval, out_of(lead.won, lead.seeds)]
