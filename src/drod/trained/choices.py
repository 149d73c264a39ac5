"""The settings that the trained learner chooses for itself when it is given only data."""

from collections.abc import Mapping

from drod._utils.display import Display
from drod.data import suggest_settings
from drod.nn.pretrained.source import network_settings
from drod.settings import Config
from drod.trained.pretrained import FINE_TUNING


def choose_settings(
    config: Config | None, overrides: Mapping[str, object], display: Display, has_data: bool
) -> dict[str, object]:
    """With a `config` the learner chooses nothing, since its defaults are part of an experiment."""
    if config is not None:
        return {}
    start: dict[str, object] = {"method.recipe": "plus", "model.calibrate": True}
    if pretrained := overrides.get("model.pretrained"):
        start |= network_settings(str(pretrained))
        if start.get("model.backbone") != "mobilenetv2":  # which has choices of its own
            start |= FINE_TUNING
    return start | suggest_settings(str(overrides["data.source"]), start | dict(overrides), display)
