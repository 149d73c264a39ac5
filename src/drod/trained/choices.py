"""The settings that the trained learner chooses for itself when it is given only data."""

import math
from collections.abc import Mapping

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.data import suggest_settings
from drod.data.auto_settings import images_per_task
from drod.nn.layers import NORM_MOMENTUM
from drod.nn.pretrained.source import network_settings
from drod.settings import Config, Settings, load_settings
from drod.settings.config_file import spelled_out
from drod.trained.pretrained import FINE_TUNING

_RECALIBRATE = "train.recalibrate"
_MOST_STALE_SHARE = 0.01


def choose_settings(
    config: Config | None, overrides: Mapping[str, object], display: Display, has_data: bool
) -> dict[str, object]:
    """A `config`'s defaults are part of an experiment, so they change only if its scores would be wrong."""
    if isinstance(config, Settings):  # these leave nothing open
        return {}
    if config is not None:
        base = load_settings(config, overrides)
        is_open = not base.train.recalibrate and _RECALIBRATE not in spelled_out(config) | dict(overrides)
        return {_RECALIBRATE: True} if is_open and (not has_data or _statistics_lag(base, display)) else {}
    start: dict[str, object] = {"method.recipe": "plus", "model.calibrate": True}
    if pretrained := overrides.get("model.pretrained"):
        start |= network_settings(str(pretrained))
        if start.get("model.backbone") != "mobilenetv2":  # which has choices of its own
            start |= FINE_TUNING
    return start | suggest_settings(str(overrides["data.source"]), start | dict(overrides), display)


def _statistics_lag(settings: Settings, display: Display) -> bool:
    """Whether a task's steps leave a tier's running statistics with a share of those that it began with."""
    try:
        images = images_per_task(settings.data, display) / len(settings.fleet.members())
    except DrodError:  # loading names the fault, and a cluster's data need not be on this machine
        return False
    train = settings.train
    # A client of tier 0 divides its steps among all the tiers.
    steps = train.rounds * train.epochs * math.ceil(images / train.batch) / len(settings.fleet.budgets)
    return bool((1 - NORM_MOMENTUM) ** steps > _MOST_STALE_SHARE)
