"""The commands `run` and `plan` as functions."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from drod.display import Display
from drod.results import Results, TierPlan
from drod.settings import Config, Settings, load_settings
from drod.settings.keys import digest

Source = str | os.PathLike[str]


def run(
    config: Config | None = None,
    *,
    data: Source | None = None,
    out: Source | None = None,
    overrides: Mapping[str, Any] | None = None,
    display: Display | None = None,
) -> Results:
    """Train a simulated fleet, or resume the one in `out`.

    `config` is a preset's name, a TOML file or `Settings`, and `overrides` has dotted keys, as in
    `{"train.rounds": 5}`. `out` defaults to a folder under `runs/` that is named after the settings.
    """
    display = display or Display()
    settings = _settle(config, data, overrides, display)
    folder = _default_folder(config, settings) if out is None else Path(out).expanduser()

    from drod.simulate import simulate  # after the settings, so that a mistake in them is told at once

    results = simulate(settings, folder, display)
    display.note(f"The model, the results and report.html are in {folder}.")
    return results


def plan(
    config: Config | None = None,
    *,
    data: Source | None = None,
    overrides: Mapping[str, Any] | None = None,
    display: Display | None = None,
) -> tuple[TierPlan, ...]:
    """Each tier's shape and cost, largest first. Nothing is trained or downloaded."""
    display = display or Display()
    settings = _settle(config, data, overrides, display)

    from drod.planning import plan_tiers

    return plan_tiers(settings, display)


def _settle(
    config: Config | None, data: Source | None, overrides: Mapping[str, Any] | None, display: Display
) -> Settings:
    source = {} if data is None else {"data.source": data}
    return load_settings("demo" if config is None else config, {**(overrides or {}), **source})


def _default_folder(config: Config | None, settings: Settings) -> Path:
    named = settings.data.source if config is None or isinstance(config, Settings) else config
    name = re.sub(r"[^\w-]+", "-", Path(named).stem)[:40].strip("-") or "run"
    return Path("runs", f"{name}-{digest(settings)}")
