"""Federated continual learning on unequal devices, with nested sub-models of one network.

The names below and those of `drod.methods` and `drod.fleet` are the public interface. All else may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from drod.api import evaluate, export, extend, plan, predict, run
    from drod.deploy.records import Evaluation, Export, Prediction
    from drod.display import Display
    from drod.errors import DrodError
    from drod.reports import report
    from drod.results import Results, TierPlan, read_results
    from drod.settings import Settings, load_settings
    from drod.sweeps import SweepOutcome, sweep

__all__ = [
    "Display",
    "DrodError",
    "Evaluation",
    "Export",
    "Prediction",
    "Results",
    "Settings",
    "SweepOutcome",
    "TierPlan",
    "evaluate",
    "export",
    "extend",
    "load_settings",
    "plan",
    "predict",
    "read_results",
    "report",
    "run",
    "sweep",
]

# Imported on first use, so that `drod --help` waits for none of them.
_HOMES = {
    "Display": "display",
    "DrodError": "errors",
    "Evaluation": "deploy.records",
    "Export": "deploy.records",
    "Prediction": "deploy.records",
    "Results": "results",
    "Settings": "settings",
    "SweepOutcome": "sweeps",
    "TierPlan": "results",
    "evaluate": "api",
    "export": "api",
    "extend": "api",
    "load_settings": "settings",
    "plan": "api",
    "predict": "api",
    "read_results": "results",
    "report": "reports",
    "run": "api",
    "sweep": "sweeps",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'drod' has no attribute {name!r}")
    return getattr(importlib.import_module(f"drod.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
