"""What a run can be told: the schema, the presets, and reading both from TOML."""

from drod.settings.config_file import PRESETS, Config, load_settings, to_toml
from drod.settings.schema import Settings

__all__ = ["PRESETS", "Config", "Settings", "load_settings", "to_toml"]
