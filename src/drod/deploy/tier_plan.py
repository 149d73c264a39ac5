"""Computes each tier's shape and cost, without training."""

from drod._utils.display import Display
from drod._utils.files import as_path
from drod.data import class_count
from drod.data.catalog import spelled_as_known
from drod.data.formats import open_source
from drod.data.per_photo import listed_tasks
from drod.learners import learner_for, open_model
from drod.results.schema import TierPlan
from drod.runs.model import load_backbones
from drod.settings import Settings


def plan_tiers(settings: Settings, display: Display, latency: bool = False) -> tuple[TierPlan, ...]:
    return learner_for(settings).plan_tiers(settings, _count_classes(settings, display), display, latency)


def _count_classes(settings: Settings, display: Display) -> int:
    """Those of the data, together with those of the run that it extends."""
    known: tuple[str, ...] = ()
    if settings.data.extends:
        load_backbones(settings.plugins)
        known = open_model(as_path(settings.data.extends)).classes
    if settings.privacy.adds_noise:
        return len(listed_tasks(settings, known).classes)
    if known:
        return len({*known, *spelled_as_known(open_source(settings.data, display), known).classes})
    return class_count(settings.data, display)
