"""Loads and validates settings from a preset or a TOML file with overrides, and writes them as TOML."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from drod import migrations
from drod._utils.errors import DrodError, suggestion
from drod._utils.files import Source, as_path, read_toml, require_format
from drod.settings.error_messages import invalid_setting, unknown_setting
from drod.settings.keys import BUFFER_CAP_KEY, as_flat, flatten, nest
from drod.settings.learners import check_all_used, with_tier_count
from drod.settings.privacy_checks import check_privacy
from drod.settings.recipes import RECIPE_KEY, check_recipe, switch_recipe
from drod.settings.scenarios import check_scenario
from drod.settings.schema import Settings

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.toml"))}
NOT_IN_FLEET_CONFIG = (
    *("data.source", "data.extends", "data.partition", "data.alpha"),
    *("fleet.clients", "fleet.roster"),
)
"""What a fleet's `config.toml` leaves out. These come from `fleet.toml`, or from each machine's command."""

Config = Source | Settings
"""A preset's name, the path of a TOML file, or settings that are loaded already."""


def load_settings(config: Config = "demo", overrides: Mapping[str, Any] | None = None) -> Settings:
    """Read `config` and apply `overrides`, whose keys are dotted: `{"train.rounds": 5}`."""
    base = as_flat(config) if isinstance(config, Settings) else _read(config)
    return _validate(_layer(base, flatten(overrides or {})))


def spelled_out(config: Source) -> dict[str, Any]:
    """The dotted settings that a file gives itself, without those of its preset. A preset gives none."""
    if isinstance(config, str) and config in PRESETS:
        return {}
    table = flatten(read_toml(as_path(config)))
    return {key: value for key, value in table.items() if key not in ("format", "preset")}


def to_toml(settings: Settings) -> str:
    return tomli_w.dumps({"format": migrations.settings_format(), **settings.model_dump(mode="json")})


def _read(config: Source) -> dict[str, Any]:
    if isinstance(config, str) and config in PRESETS:
        return flatten(read_toml(PRESETS[config]))
    path = as_path(config)
    if not path.exists():
        hint = "" if path.suffix else " " + suggestion(str(config), PRESETS)
        raise DrodError(f"{config} is neither a preset nor a file.{hint}")
    flat = flatten(read_toml(path))
    if "format" in flat:
        stored_format = _known_format(path, flat.pop("format"))
        flat = migrations.with_new_names(flat, stored_format)
        if _is_stored_whole(flat):  # then no preset or recipe of today has a say
            return as_flat(Settings()) | migrations.with_added_settings(flat)
    preset = str(flat.pop("preset", "paper"))
    if preset not in PRESETS:
        raise DrodError(f"{path} names the preset {preset}, which is unknown. {suggestion(preset, PRESETS)}")
    return _layer(_read(preset), flat)


def _known_format(path: Path, found: object) -> int:
    newest = migrations.settings_format()
    if str(found) not in map(str, range(1, newest)):
        require_format(path, found, newest)
    return int(str(found))


def _is_stored_whole(flat: Mapping[str, Any]) -> bool:
    """Whether a file is as drod stored it. One that is written by hand, or cut, gets today's defaults."""
    always_stored = as_flat(Settings()).keys() - {*migrations.ADDED, *NOT_IN_FLEET_CONFIG}
    return "preset" not in flat and always_stored <= flat.keys()


def _layer(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    if RECIPE_KEY in above:
        below = switch_recipe(below, above[RECIPE_KEY])
    if "continual.buffer" in above:  # a size that the user sets stays
        below = below | {BUFFER_CAP_KEY: 0}
    return below | {key: _plain(value) for key, value in above.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def require_known(keys: Iterable[str]) -> None:
    valid = as_flat(Settings())
    for key in keys:
        if key not in valid and not key.startswith(("options.", "fleet.roster.")):
            raise unknown_setting(key, valid)


def _validate(flat: dict[str, Any]) -> Settings:
    require_known(flat)
    try:
        settings = Settings.model_validate(nest(with_tier_count(flat)))
    except ValidationError as error:
        raise invalid_setting(error, as_flat(Settings())) from error
    check_all_used(settings, as_flat(settings), as_flat(Settings()))
    check_recipe(settings)
    check_scenario(settings)
    check_privacy(settings)
    return settings
