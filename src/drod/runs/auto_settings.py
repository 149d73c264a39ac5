"""The settings of a run that is given data and no configuration."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.data import suggest_settings
from drod.nn.pretrained.source import network_settings
from drod.runs import CONFIG_FILE
from drod.runs.earlier_reading import predates_checks
from drod.runs.pretrained_start import FINE_TUNING
from drod.settings import Settings, load_settings
from drod.settings.keys import differences, flatten


def choose_settings(
    source: str, overrides: Mapping[str, Any], display: Display, may_resume: Iterable[Path] = ()
) -> Settings:
    """The user's `overrides` win, and every other choice is told to `display`.

    If version 0.1 began this very run in one of the folders `may_resume`, its choices stand.
    """
    given = flatten(overrides)
    start: dict[str, Any] = {"method.recipe": "plus"}
    if pretrained := given.get("model.pretrained"):
        start |= network_settings(str(pretrained)) | FINE_TUNING

    def with_choices(chosen: dict[str, Any]) -> Settings:
        return load_settings("paper", chosen | given | {"data.source": source})

    def as_begun() -> dict[str, Any] | None:
        configs = filter(predates_checks, (folder / CONFIG_FILE for folder in may_resume))
        for config, layout in product(configs, ("auto", "folders")):
            with suppress(DrodError):
                reading = {"data.layout": layout} | start | given
                chosen = start | suggest_settings(source, reading, display, safeguards=False)
                if all(
                    key.startswith("options.")
                    for key in differences(load_settings(config), with_choices(chosen))
                ):
                    return chosen
        return None

    chosen = as_begun() or start | suggest_settings(source, start | given, display)
    settings = with_choices(chosen)
    lines = [
        f"  {key} = {json.dumps(value, ensure_ascii=False)}"
        for key, value in sorted(chosen.items())
        if key not in given
    ]
    display.note("\n".join([f"Settings chosen for {source}. --set KEY=VALUE changes any of them.", *lines]))
    return settings
