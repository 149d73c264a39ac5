"""The one place that picks a learner. Each imports its own libraries only when one of its names is used."""

from pathlib import Path

from drod import frozen, trained
from drod.runs.array_file import read_header
from drod.runs.learner import Learner
from drod.runs.model import Model, model_file
from drod.settings import Settings

LEARNERS: dict[str, Learner] = {"trained": trained, "frozen": frozen}


def learner_for(settings: Settings) -> Learner:
    return LEARNERS[settings.learner]


def open_model(run: Path) -> Model:
    """The finished model in a run's folder or a client's. `run` may also be the model's file itself."""
    path = model_file(run)
    return LEARNERS["frozen" if "encoders" in read_header(path) else "trained"].open_model(path)
