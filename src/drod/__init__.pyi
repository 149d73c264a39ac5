from ._utils.display import Display as Display
from ._utils.errors import DrodError as DrodError
from .api import (
    calibrate as calibrate,
    evaluate as evaluate,
    export as export,
    extend as extend,
    inspect as inspect,
    load as load,
    plan as plan,
    run as run,
)
from .data.in_memory import store_data as store_data
from .data.inspection import Inspection as Inspection
from .deploy.prediction import predict as predict
from .deploy.predictor import Predictor as Predictor
from .deploy.return_types import (
    Candidate as Candidate,
    Evaluation as Evaluation,
    Export as Export,
    Prediction as Prediction,
)
from .edits import classes as classes, forget as forget
from .results.schema import Results as Results, TierPlan as TierPlan, read_results as read_results
from .runs.forgotten import Forgotten as Forgotten
from .settings import Settings as Settings, load_settings as load_settings
from .studies.report import report as report
from .studies.sweep import SweepOutcome as SweepOutcome, sweep as sweep
