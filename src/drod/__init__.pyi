from ._utils.display import Display
from ._utils.errors import DrodError
from .api import evaluate, export, extend, plan, predict, run
from .deploy.return_types import Evaluation, Export, Prediction
from .results.schema import Results, TierPlan, read_results
from .settings import Settings, load_settings
from .studies.report import report
from .studies.sweep import SweepOutcome, sweep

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
