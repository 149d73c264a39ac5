"""An extension's settings: the finished run's, with new data and whatever else may change."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod.data.catalog import Catalog
from drod.data.formats import open_source, settled_by, stored
from drod.data.formats.folders import CLASS_FOLDERS, SITES
from drod.data.names import folded
from drod.data.safeguards import safeguards
from drod.results.schema import read_results
from drod.settings import Settings, load_settings
from drod.settings.data import READER_KEY
from drod.settings.keys import differences, flatten
from drod.settings.learners import HEAD_KEYS, data_as_used
from drod.settings.privacy import PrivacySettings

NOT_INHERITED: dict[str, Any] = {"data.tasks": 1, "data.class_order": "shuffled"}
"""The finished run's values describe its own data."""
ONE_DOMAIN = {"data.scenario": "class", "data.domain_order": "shuffled"}

# These shaped the weights, the buffers, a method's stored state, or the scores that the new ones continue.
_FIXED = (
    "model.",
    "method.",
    "continual.method",
    "train.one_way",
    "data.image_size",
    "data.resize",
    "data.intensity_range",
    "data.validation",
    "data.blur",
    "data.task_order",
    "fleet.budgets",
    "fleet.limits",
    "fleet.clients",
)


def extension_settings(run: Path, source: str, overrides: Mapping[str, Any], display: Display) -> Settings:
    results = read_results(run)
    finished = results.config
    given = flatten(overrides)
    if finished.plugins and "plugins" not in given:
        raise DrodError(
            f"{run} was trained with the plugins {listing(finished.plugins)}, and a stored run cannot make "
            "drod run code. If you trust them, name them again with --set plugins=[...]."
        )
    own = {"data.source": source, "data.extends": str(run)}
    newest = {READER_KEY: Settings().data.reader}  # the earlier images stay where they are all the same
    settings = load_settings(finished, NOT_INHERITED | ONE_DOMAIN | newest | given | own)
    check_unchanged(finished, settings)
    if any(tier.probabilities and tier.probabilities.fitted_on == "field" for tier in results.tiers):
        display.warn(f"The new model will lack the calibration of {run}. Repeat drod calibrate on it.")
    if settings.privacy.adds_noise:  # nothing is chosen from the photos
        return settings
    settled = settled_by(results.classes, settings.data, display)
    settings = load_settings(settings, {"data": settled})
    data = settings.data
    if "data.flip" not in given and data_as_used(settings).flip:
        with suppress(DrodError):  # loading names the fault
            if "data.flip" in safeguards(data, display, results.classes):
                display.note(
                    "Flips are turned off, since they would mix up classes. data.flip=true keeps them."
                )
                settings = load_settings(settings, {"data.flip": False})
    train = stored.read(source).train if stored.is_stored(source) else None
    if train and train.clients and "data.partition" not in given and finished.data.scenario != "domain":
        settings = load_settings(settings, {"data.partition": "natural"})
    if "data.layout" not in given and data.partition == "natural" and data.layout in ("auto", "sites"):
        settings = load_settings(settings, {"data.layout": _layout_by_roster(settings, display)})
    if "data.scenario" not in given and finished.data.scenario == "domain" and data.partition != "natural":
        train = open_source(settings.data, display).train
        settings = load_settings(settings, {"data.scenario": "domain"} if train and train.clients else {})
    if "data.tasks" not in given and (named := open_source(settings.data, display).tasks):
        return load_settings(settings, {"data.tasks": len(named)})
    return settings


def _layout_by_roster(settings: Settings, display: Display) -> str:
    """Outer folders that are named like the clients are sites, however few classes they share."""

    def read(layout: str) -> Catalog | None:
        with suppress(DrodError):  # loading names the fault
            return open_source(settings.data.model_copy(update={"layout": layout}), display)
        return None

    if (found := read("auto")) and found.layout not in (SITES, CLASS_FOLDERS):
        return "auto"
    found = read("sites")
    sites = set(map(folded, found.train.clients or ())) if found and found.train else set()
    return "sites" if sites and sites <= set(map(folded, settings.fleet.members())) else settings.data.layout


def check_unchanged(finished: Settings, settings: Settings) -> None:
    fixed = (*_FIXED, *(f"options.{name}." for name in finished.options if name != finished.continual.method))
    if bool(finished.fleet.roster) != bool(settings.fleet.roster):
        fixed += ("fleet.roster",)
    changes = [
        f"{key} ({before} there, {after} here)"
        for key, (before, after) in differences(finished, settings).items()
        if key.startswith(fixed)
        and key not in HEAD_KEYS
        and before is not None  # a plugin's option that is newer than the run has no value
    ]
    changes += privacy_changes(finished.privacy, settings.privacy)
    if changes:
        raise DrodError(
            f"Extending {settings.data.extends} cannot change {listing(changes)}. "
            "Leave that as it was, or start a new run."
        )


def check_outside(run: Path, out: Path) -> None:
    if out.resolve().is_relative_to(run.resolve()):
        raise DrodError(f"Extending leaves {run} as it is, so --out must be a folder outside it.")


def privacy_changes(earlier: PrivacySettings, now: PrivacySettings) -> list[str]:
    """A guarantee is of the whole model, so it cannot begin, end or change part of the way."""
    return [
        f"privacy.{name} ({before} there, {after} here)"
        for name in ("secure_aggregation", "min_clients", "epsilon", "delta")
        if (before := getattr(earlier, name)) != (after := getattr(now, name))
    ]
