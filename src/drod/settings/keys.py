"""Settings as flat tables of dotted keys, for overriding, comparing and hashing them."""

import hashlib
import json
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any

from drod import migrations
from drod._utils.errors import DrodError
from drod.settings.data import READER_KEY
from drod.settings.schema import Settings

MAX_NESTING = 8
BUFFER_CAP_KEY = "continual.buffer_cap"

# Its keys are users' client names, which may hold dots.
_ROSTER = "fleet.roster"
# These name files and columns, where TOML would read 2024_01 as a number and 2024-01-05 as a date.
_NAMES = (
    *("data.source", "data.extends", "model.pretrained"),
    *("data.label_column", "data.path_column", "data.group_column"),
)


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"train": {"lr": 0.1}} becomes {"train.lr": 0.1}. Keys that are dotted already stay as they are."""
    flat: dict[str, Any] = {}
    for name, value in table.items():
        key = f"{prefix}{name}"
        if key.count(".") >= MAX_NESTING and not key.startswith(_ROSTER):
            raise DrodError(f"{key[:80]} nests more than {MAX_NESTING} deep, the limit for a setting.")
        if isinstance(value, Mapping) and key != _ROSTER:
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".", 2 if key.startswith(_ROSTER) else -1)
        parent = table
        for section in sections:
            parent = parent.setdefault(section, {})
            if not isinstance(parent, dict):
                raise DrodError(f"{key} cannot be set, because {section} has been given a single value.")
        parent[name] = dict(value) if isinstance(value, Mapping) else value
    return table


def as_flat(settings: Settings) -> dict[str, Any]:
    return flatten(settings.model_dump(mode="json"))


def defining(settings: Settings) -> dict[str, Any]:
    """The flat settings that define the experiment. `runtime.*`, an idle cap and unused privacy do not."""
    flat = as_flat(settings)
    del flat[READER_KEY]  # where it makes a difference, the data's fingerprint shows that
    if not (settings.data.extends and settings.continual.buffer_cap):
        del flat[BUFFER_CAP_KEY]
    left_out = ("runtime.",) if settings.privacy.is_on else ("runtime.", "privacy.")
    return {key: value for key, value in flat.items() if not key.startswith(left_out)}


def with_true_counts(settings: Settings) -> Settings:
    """`settings` with the `fleet.clients` of its roster, if it has one."""
    fleet = settings.fleet.model_copy(update={"clients": settings.fleet.counts()})
    return settings.model_copy(update={"fleet": fleet})


def derived(settings: Settings) -> set[str]:
    """The keys that a run computes once it knows its classes. Until then they hold placeholders."""
    return {"fleet.budgets"} if settings.fleet.limits else set()


def differences(first: Settings, second: Settings) -> dict[str, tuple[Any, Any]]:
    """The defining keys on which two settings differ, with both values (None where one lacks the key)."""
    ours = defining(first)
    theirs = defining(second)
    if first.fleet.roster and second.fleet.roster:  # a roster overrules the counts
        del ours["fleet.clients"], theirs["fleet.clients"]
    return {
        key: (ours.get(key), theirs.get(key)) for key in ours | theirs if ours.get(key) != theirs.get(key)
    }


def digest(settings: Settings) -> str:
    """An 8-character hash of the defining settings, for the name of a new run's folder."""
    flat = defining(settings)
    for key, earlier_value in migrations.ADDED.items():
        if key.startswith("options.") and flat.get(key) == earlier_value:
            del flat[key]
    # A run that was stored before a method gave up its name must keep its folder to itself.
    if any(flat[rename.key] == rename.old for rename in migrations.RENAMED):
        flat["format"] = migrations.settings_format()
    return flat_digest(flat)


def flat_digest(flat: Mapping[str, Any]) -> str:
    """An 8-character hash of dotted settings. It skips first defaults, so no later default changes it."""
    first_defaults = as_flat(Settings()) | migrations.ADDED | migrations.FIRST_DEFAULTS
    hashed = {
        key: value
        for key, value in flat.items()
        if key.startswith(("options.", "privacy.")) or value != first_defaults.get(key)
    }
    return hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()[:8]


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Read `--set KEY=VALUE` arguments. A value is TOML, or else a bare word."""
    parsed: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise DrodError(f"--set takes KEY=VALUE, such as train.rounds=5, not {assignment!r}.")
        parsed[key] = text if key in _NAMES and not text.startswith(("'", '"')) else _parse_value(text)
    return parsed


def _parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        # A shell strips the quotes from ["cat","dog"], which leaves a list of bare words.
        if text.startswith("[") and text.endswith("]") and "[" not in text[1:]:
            return [_parse_value(item.strip()) for item in text[1:-1].split(",") if item.strip()]
        return text
