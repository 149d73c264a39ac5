"""Settings inside drod's own files: results, checkpoints and sweeps' manifests."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer

from drod import migrations
from drod.settings.keys import defining, flat_digest, flatten, nest
from drod.settings.schema import Settings


def to_stored(settings: Settings) -> dict[str, Any]:
    """The nested JSON dictionary to store. It names its format, unless that is the first."""
    table = settings.model_dump(mode="json")
    stored_format = migrations.settings_format()
    return table if stored_format == 1 else {"format": stored_format, **table}


def from_stored(table: Mapping[str, Any]) -> Settings:
    """The settings that any release meant by the nested `table`. Raises `ValueError` if it is not valid."""
    flat = flatten(table)
    stored_format = flat.pop("format", 1)
    if stored_format not in range(1, migrations.settings_format() + 1):
        raise ValueError(f"this drod does not know settings of format {stored_format}")
    flat = migrations.with_added_settings(migrations.with_new_names(flat, stored_format))
    return Settings.model_validate(nest(flat))


def digest_as_stored(table: Mapping[str, Any]) -> str:
    """The digest that the release which stored `table` took of it. No migration changes it."""
    defining_keys = defining(from_stored(table)).keys()
    flat = flatten(table)
    return flat_digest({key: flat[key] for key in flat if key in defining_keys or key.startswith("options.")})


StoredSettings = Annotated[
    Settings,
    BeforeValidator(lambda value: from_stored(value) if isinstance(value, Mapping) else value),
    PlainSerializer(to_stored, when_used="json"),
]
"""The type of a field of settings in a record that is stored as JSON."""
