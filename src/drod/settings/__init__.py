"""A run's settings: the schema, the presets, and loading from TOML."""

from drod.settings.config_file import PRESETS, Config, load_settings, to_toml
from drod.settings.schema import Settings
