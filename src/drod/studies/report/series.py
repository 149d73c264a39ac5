"""Groups runs into series: repeats of one experiment with different seeds."""

import json
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from drod._utils.errors import listing
from drod.results.schema import Results, TierResult
from drod.settings import Settings
from drod.studies.ignored_settings import shared_by_seeds
from drod.studies.report.find_runs import Run

FINGERPRINT = "data.fingerprint"
PLUGIN_SOURCE = "plugin source"

T = TypeVar("T")


@dataclass(eq=False)
class Series:
    """Runs with the same settings, data and plugin sources, by seed."""

    settings: Settings
    keys: dict[str, Any]
    """Its effective settings, with `FINGERPRINT` and `PLUGIN_SOURCE` where those differ between series."""
    name: str = ""
    runs: dict[int, Results] = field(default_factory=dict)
    folders: dict[int, Path] = field(default_factory=dict)
    missing: dict[int, Run] = field(default_factory=dict)

    @property
    def example(self) -> Results | None:
        return next(iter(self.runs.values()), None)

    @property
    def tiers(self) -> tuple[TierResult, ...]:
        """The tiers of one finished run, for their shapes and costs, which no seed changes."""
        return self.example.tiers if self.example else ()

    def by_seed(self, score: Callable[[Results], float | None]) -> dict[int, float]:
        scores = {seed: score(run) for seed, run in sorted(self.runs.items())}
        return {seed: value for seed, value in scores.items() if value is not None and not math.isnan(value)}

    def class_il(self, tier: int | None = None) -> dict[int, float]:
        return self.by_seed(lambda run: (run.fleet if tier is None else run.tiers[tier]).class_il)


def json_key(value: Any) -> str:
    """`value` as canonical JSON, for use as a dictionary key."""
    return json.dumps(value, sort_keys=True)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def group_into_series(runs: Sequence[Run], warnings: list[str]) -> list[Series]:
    by_settings = grouped(runs, lambda run: json_key(shared_by_seeds(run.settings)))
    repeats: list[Path] = []
    pooled = [series for alike in by_settings for series in _split_by_origin(alike, repeats)]
    if repeats:
        warnings.append(f"These runs repeat another, seed and all, and are left out: {listing(repeats)}.")
    _mark_origins(pooled, FINGERPRINT, _data_settings, lambda run: run.data_fingerprint)
    _mark_origins(pooled, PLUGIN_SOURCE, _own_code, _plugin_source)
    return pooled


def _split_by_origin(runs: Sequence[Run], repeats: list[Path]) -> list[Series]:
    def new_series() -> Series:
        name = next((run.arm for run in runs if run.arm), "")
        return Series(runs[0].settings, shared_by_seeds(runs[0].settings), name)

    by_origin: dict[str, Series] = {}
    for run in runs:
        if results := run.results:
            origin = json_key([results.data_fingerprint, results.plugin_digests, results.scored_on])
            series = by_origin.setdefault(origin, new_series())
            if run.settings.seed in series.runs:
                repeats.append(run.folder)
            else:
                series.runs[run.settings.seed], series.folders[run.settings.seed] = results, run.folder
    split = list(by_origin.values()) or [new_series()]
    finished = {seed for series in split for seed in series.runs}
    split[-1].missing = {run.settings.seed: run for run in runs if run.settings.seed not in finished}
    return split


def _mark_origins(
    pooled: Sequence[Series], key: str, named_by: Callable[[Series], Any], origin: Callable[[Results], str]
) -> None:
    """Add `key` to series whose `named_by` settings are equal but whose `origin` (data or code) differs."""
    for group in grouped(pooled, lambda series: json_key(named_by(series))):
        origins = {series: origin(series.example) for series in group if series.example}
        if len(set(origins.values())) > 1:
            for series in group:
                series.keys[key] = origins.get(series) or list(origins.values())[-1]


def _data_settings(series: Series) -> dict[str, Any]:
    return {key: value for key, value in series.keys.items() if key.startswith("data.")}


def _own_code(series: Series) -> list[str]:
    """The plugins that it used, and the methods that were registered without one."""
    return sorted(series.example.plugin_digests if series.example else series.settings.plugins)


def _plugin_source(run: Results) -> str:
    return "+".join(digest[:8] for _, digest in sorted(run.plugin_digests.items()))
