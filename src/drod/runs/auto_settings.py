"""The settings of a run that is given data and no configuration."""

import json
from collections.abc import Mapping
from typing import Any

from drod._utils.display import Display
from drod.data import suggest_settings
from drod.nn.pretrained.source import network_settings
from drod.runs.pretrained_start import FINE_TUNING
from drod.settings import Settings, load_settings
from drod.settings.keys import flatten


def choose_settings(source: str, overrides: Mapping[str, Any], display: Display) -> Settings:
    """The user's `overrides` win, and every other choice is told to `display`."""
    given = flatten(overrides)
    start: dict[str, Any] = {"method.recipe": "plus"}
    if pretrained := given.get("model.pretrained"):
        start |= network_settings(str(pretrained)) | FINE_TUNING
    chosen = start | suggest_settings(source, start | given, display)
    settings = load_settings("paper", chosen | given | {"data.source": source})
    lines = [
        f"  {key} = {json.dumps(value, ensure_ascii=False)}"
        for key, value in sorted(chosen.items())
        if key not in given
    ]
    display.note("\n".join([f"Settings chosen for {source}. --set KEY=VALUE changes any of them.", *lines]))
    return settings
